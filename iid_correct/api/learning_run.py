"""The stages of `learn`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from iid_correct.activations.layer import Layer
from iid_correct.activations.layer_selection import (
    find_block_layers,
    select_layers_by_depth,
    select_layers_by_name,
)
from iid_correct.activations.runner import ModelRunner
from iid_correct.api.context import LearningContext
from iid_correct.api.evidence import Evidence, apply_fit, describe_rejection
from iid_correct.api.example_suspects import ExampleAnalyzer
from iid_correct.api.label_selection import is_hidden_by_labels, select_targets_by_labels
from iid_correct.api.report import ReportOutput, write_report
from iid_correct.api.whole_image import (
    build_background_cluster,
    build_degradation_cluster,
    build_label_cluster,
    create_degradation_target,
    discover_degradations,
)
from iid_correct.concepts.concepts import Concepts
from iid_correct.concepts.config import DEFAULT_CONCEPT_CONFIG
from iid_correct.concepts.discovery import discover_concepts
from iid_correct.concepts.learners.base import Learner
from iid_correct.concepts.scoring import (
    ConceptScores,
    ScoringRequest,
    create_scoring_request,
    score_concepts,
)
from iid_correct.correction.correction import Correction
from iid_correct.correction.schema import MAX_PARAMETER_COUNT
from iid_correct.data.classes import Classes
from iid_correct.data.loader import ImageLoader
from iid_correct.detection.background import ConceptMap, compute_concept_maps
from iid_correct.detection.ranking import (
    SuspectCluster,
    build_suspect_records,
    rank_suspects,
)
from iid_correct.detection.template_matching import refit_template_detectors
from iid_correct.errors import ModelError, ParameterError
from iid_correct.fitting.config import DEFAULT_FITTING_CONFIG
from iid_correct.fitting.cost import CostModel
from iid_correct.fitting.target import Target
from iid_correct.models.fingerprint import compute_fingerprint
from iid_correct.progress import log_notice, track_progress

# The rest of the file's size limit is reserved for fitted detectors and operators.
MAX_CONCEPT_PARAMETER_FRACTION = 0.9


@dataclass
class LearningRun:
    """The state that rank 0 keeps while all ranks score the images outside the sample."""

    runner: ModelRunner
    loader: ImageLoader
    evidence: Evidence
    classes: Classes
    context: LearningContext = field(init=False)
    labels: Tensor | None = None
    operator_layers: list[Layer] = field(default_factory=list)
    concepts: list[Concepts] = field(default_factory=list)
    clusters: list[SuspectCluster] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    maps: list[ConceptMap] = field(default_factory=list)
    ambiguity: str | None = None

    @property
    def next_concept_id(self) -> int:
        """The id of the next detector that is added."""
        return sum(map(len, self.concepts))

    def find_suspects(
        self, layer_names: Sequence[str], learner: Learner, concept_count: int | None, seed: int
    ) -> ScoringRequest:
        """Learn the concepts, and return the suspects' detectors."""
        concept_layers = self._select_layers(layer_names)
        parameter_count = (concept_count or 0) * sum(
            layer.channel_count for layer in concept_layers
        )
        if parameter_count > MAX_CONCEPT_PARAMETER_FRACTION * MAX_PARAMETER_COUNT:
            raise ParameterError(
                f"{concept_count} concepts per layer exceed the file size limit. Lower `concepts`."
            )
        layers = [*concept_layers, *self.operator_layers]
        self.context = LearningContext.from_layers(self.runner, self.loader, layers, seed)
        self.labels = self.context.match_labels(self.classes, log_failure=True)
        concept_scores = self._discover_concepts(concept_layers, learner, concept_count)
        self._add_evidence_suspects(concept_scores)
        evidence_count = len(self.clusters)
        self._add_whole_image_suspects(concept_scores)
        claimed_ids = {
            member.concept_id
            for cluster in self.clusters
            if cluster.kind != "background" and cluster.source != "labels"
            for member in cluster.members
        }
        ranked = rank_suspects(self.runner, self.context.samples, concept_scores)
        self.clusters += [c for c in ranked if c.primary.concept_id not in claimed_ids]
        self.clusters[evidence_count:] = sorted(
            self.clusters[evidence_count:], key=lambda c: -c.score
        )
        primaries = [cluster.primary for cluster in self.clusters]
        return create_scoring_request(self.context.samples, primaries)

    def build_correction(
        self,
        image_names: list[str],
        image_scores: Tensor,
        fit: str,
        force: bool,
        report: ReportOutput | None,
    ) -> Correction:
        """Return the result, given the suspects' scores on all images."""

        def get_image_key(index: int) -> str:
            return self.loader.source.compute_image_key(image_names[index])

        correction = Correction(
            self.runner.preprocessing,
            self.classes,
            compute_fingerprint(self.runner.model),
            tuple(layer.name for layer in self.operator_layers),
            tuple(self.concepts),
            build_suspect_records(
                self.clusters,
                image_scores,
                get_image_key,
                self.context.samples.logits.argmax(1) if self.labels is None else self.labels,
            ),
        )
        correction = self._fit_evidence(correction, fit, force)
        if report:
            write_report(correction, self.context, self.evidence, report)
        return correction

    def _fit_evidence(self, correction: Correction, fit: str, force: bool) -> Correction:
        if self.ambiguity and not force:
            return replace(correction, rejection=self.ambiguity)
        if self.targets:
            fitter = self.context.create_fitter(correction, self.labels, fit, force)
            result = fitter.fit_targets(self.targets)
            if not force and (message := describe_rejection(result)):
                suspects = tuple(
                    s.replace_fields(recommended=False) if s.source != "images" else s
                    for s in correction.suspects
                )
                return replace(correction, suspects=suspects, rejection=message)
            return apply_fit(correction, self.targets, result)
        if self.labels is None or not self.evidence.is_empty:
            return correction
        fitter = self.context.create_fitter(correction, self.labels, fit, force=False)
        targets, accepted = select_targets_by_labels(
            self.context, self.clusters, self.maps, self.labels, fitter
        )
        correction = apply_fit(correction, targets, accepted) if accepted else correction
        # Labels overrule the unlabeled score, wherever they can test a suspect.
        hidden_ids = {
            c.primary.concept_id
            for c in self.clusters
            if is_hidden_by_labels(self.context, c, self.labels)
        }
        suspects = tuple(
            s.replace_fields(recommended=True, score=1.0)
            if s.id in correction.suppressed
            else s.replace_fields(recommended=s.recommended and s.id in hidden_ids)
            for s in correction.suspects
            if s.source != "labels" or s.id in correction.suppressed
        )
        return replace(correction, suspects=tuple(sorted(suspects, key=lambda s: -s.score)))

    def _select_layers(self, layer_names: Sequence[str]) -> list[Layer]:
        """Set the candidate layers for operators, and return the layers for concepts."""
        if layer_names:
            self.operator_layers = select_layers_by_name(self.runner, layer_names)
            return self.operator_layers
        block_layers = find_block_layers(self.runner)
        cost_model = CostModel(self.runner.layers, self.runner.flops, DEFAULT_FITTING_CONFIG)
        self.operator_layers = cost_model.select_layers_within_budget(block_layers)
        return select_layers_by_depth(block_layers, DEFAULT_CONCEPT_CONFIG.layer_depths)

    def _discover_concepts(
        self, layers: Sequence[Layer], learner: Learner, concept_count: int | None
    ) -> list[ConceptScores]:
        context, samples = self.context, self.context.samples
        if not (use_gradients := self.runner.has_gradients(layers[0])):
            log_notice("This model has no gradients, so the uncertainty region losses are skipped.")
        for layer in track_progress(layers, "Learning concepts"):
            if layer_concepts := discover_concepts(
                self.runner,
                samples,
                layer,
                learner,
                context.create_rng(),
                concept_count=concept_count,
                use_gradients=use_gradients,
            ):
                self.concepts.append(layer_concepts)
        if not self.concepts:
            raise ModelError(
                f"The model's activations are constant on {self.loader.source.origin}. Check the "
                "images, the weights, `mean` and `std`."
            )
        learned_scores = score_concepts(samples, self.concepts)
        scores = refit_template_detectors(
            samples, self.concepts, learned_scores, context.create_rng()
        )
        self.concepts += [refit.concept for refit in scores[len(learned_scores) :]]
        return scores

    def _add_evidence_suspects(self, concept_scores: Sequence[ConceptScores]) -> None:
        """Add a concept, a cluster and a target for each kind of evidence."""
        context, known_concepts = self.context, [*self.concepts]
        for source in self.evidence.list_sources():
            analyzer = ExampleAnalyzer(
                context,
                self.evidence,
                self.classes,
                known_concepts,
                concept_scores,
                self.next_concept_id,
            )
            if suspect := analyzer.find_suspect(source):
                self._add_cluster(suspect.cluster)
                self.targets.append(suspect.target)
                self.ambiguity = self.ambiguity or suspect.ambiguity
        for generator in self.evidence.perturbations:
            cluster = build_degradation_cluster(
                context, generator, concept_scores, self.next_concept_id, "perturbation"
            )
            self._add_cluster(cluster)
            self.targets.append(
                create_degradation_target(context, generator, [cluster.primary, *cluster.members])
            )

    def _add_whole_image_suspects(self, concept_scores: Sequence[ConceptScores]) -> None:
        context, labels = self.context, self.labels
        self.maps = compute_concept_maps(context.samples, self.concepts)
        self._add_cluster(
            build_background_cluster(context, self.maps, concept_scores, self.next_concept_id)
        )
        for generator, pixels in discover_degradations(context):
            cluster = build_degradation_cluster(
                context, generator, concept_scores, self.next_concept_id, "images", pixels
            )
            if not any(
                other.perturbation and other.primary.overlaps_with(cluster.primary)
                for other in self.clusters
            ):
                self._add_cluster(cluster)
        if labels is not None and self.evidence.is_empty and context.has_informative_labels(labels):
            self._add_cluster(
                build_label_cluster(
                    context, self.maps, concept_scores, labels, self.next_concept_id
                )
            )

    def _add_cluster(self, cluster: SuspectCluster | None) -> None:
        """Add a suspect whose detector is a new concept."""
        if cluster:
            self.concepts.append(cluster.primary.concept)
            self.clusters.append(cluster)
