"""One case at one seed: the product under each kind of evidence, and what it is set beside."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch

import iid_correct
from benchmarks import ablation, peers
from benchmarks.cases import PreparedCase
from benchmarks.scoring import Scorer
from iid_correct.utils.filesystem import write_files


class CaseRunner:
    """Task NAME is the method `run_NAME`. Its result is cached, so an interrupted run resumes."""

    def __init__(self, case, seed, work_directory):
        self.prepared, self.work_directory = (
            PreparedCase(case, seed, work_directory),
            work_directory,
        )

    def get_result(self, task):
        """Return a dict from method to its metrics."""
        path = self.prepared.root / f"{task}.json"
        if not path.exists():
            with torch.no_grad():
                write_files({path: json.dumps(getattr(self, f"run_{task}")()).encode()})
        return json.loads(path.read_text())

    @cached_property
    def scorer(self):
        return Scorer(self.prepared)

    def run_ranking(self):
        return {"ranking": self._learn_concepts(self.prepared.get_learning_directory())[1]}

    def run_none(self):
        images = self.prepared.get_learning_directory()
        correction, metrics = self._learn_concepts(images)
        return {"none": metrics | self._suppress_top_suspects(correction, images, 1)}

    def run_mismatched(self):
        """Learn on general photos, from examples that share both the artifact and a subject."""
        images, results = self.prepared.case.images.parent / "photos" / "learn", {}
        for name, is_flat in (("mismatched examples", True), ("mismatched, labeled", False)):
            examples = self.prepared.get_mismatched_directory("tulips", is_flat)
            results |= self._learn_with_evidence(name, images, examples=examples)
        return results

    def run_common(self):
        images = self.prepared.get_labeled_directory(0.9, is_correlated=False)
        return self._learn_with_evidence(
            "overlay on 90%", images, overlay=self.prepared.case.overlay
        )

    def run_examples(self):
        images, examples = (
            self.prepared.get_learning_directory(),
            self.prepared.get_example_directory(),
        )
        return self._learn_with_evidence("examples", images, examples=examples)

    def run_overlay(self):
        images = self.prepared.get_unmarked_directory()
        return self._learn_with_evidence("overlay", images, overlay=self.prepared.case.overlay)

    def run_labels(self):
        images = self.prepared.get_labeled_directory(0.3, is_correlated=False)
        return self._learn_with_evidence("labels", images)

    def run_harmless(self):
        correction, _ = self._learn_concepts(self.prepared.get_labeled_directory())
        proposed = [
            s for s in correction.suspects if s.recommended or s.id in correction.suppressed
        ]
        return {"harmless": {"suppressed": len(proposed)}}

    def run_both(self):
        """Suppress the top two suspects, and score each of two artifacts separately."""
        first, images = self.prepared, self.prepared.get_learning_directory()
        second_case = replace(first.case.second_case, second_case=first.case)
        second = PreparedCase(second_case, first.seed, self.work_directory)
        correction, _ = self._learn_concepts(images)
        top_paths = [*iid_correct.top_images(correction, images).values()][:2]
        first_result = self._suppress_top_suspects(correction, images, 2)
        operators = iid_correct.load(first.root / "top-2.safetensors").operators
        second_result = first_result | {"outcomes": Scorer(second).score_operators(operators)}
        return {
            f"none, {prepared.case.name}": result
            | {"shown": [sum(map(prepared.is_marked, paths)) for paths in top_paths]}
            for prepared, result in ((first, first_result), (second, second_result))
        }

    def run_peers(self):
        results = peers.run_training_free_peers(self.scorer) | peers.retrain_last_layer(self.scorer)
        return {
            name: {"where": setting, "outcomes": outcomes}
            for name, (setting, outcomes) in results.items()
        }

    def run_ablation(self):
        return dict(ablation.iter_ablations(self.scorer))

    def _learn_concepts(self, images, **evidence):
        prepared, model, start_time = self.prepared, self.prepared.load_model(), time.perf_counter()
        correction = iid_correct.learn(
            model,
            images,
            size=prepared.size,
            classes=prepared.classes,
            seed=prepared.seed,
            **evidence,
        )
        top_paths = iid_correct.top_images(correction, images)[correction.suspects[0].id]
        marked_count = sum(map(prepared.is_marked, top_paths))
        return correction, {"top": marked_count, "seconds": time.perf_counter() - start_time}

    def _suppress_top_suspects(self, correction, images, suspect_count):
        concept_ids = [suspect.id for suspect in correction.suspects[:suspect_count]]
        model, seed = self.prepared.load_model(), self.prepared.seed
        with suppress(iid_correct.RejectionError):
            correction = iid_correct.suppress(correction, model, images, concept_ids, seed=seed)
        return self._score_correction(correction, f"top-{suspect_count}")

    def _learn_with_evidence(self, name, images, **evidence):
        return {name: self._score_correction(self._learn_concepts(images, **evidence)[0], name)}

    def _score_correction(self, correction, name):
        correction.save(self.prepared.root / f"{name}.safetensors")
        return {
            "outcomes": self.scorer.score_operators(correction.operators),
            "where": ", ".join(op.layer for op in correction.operators) or "nothing suppressed",
            "changed": correction.evaluation.changed if correction.evaluation else 0.0,
        }
