"""The hook in a service: one model in memory, with a fraction of requests left uncorrected for A/B.

python examples/serve_with_hook.py MODEL directions.safetensors [WEIGHTS]
"""

import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

import iid_correct


class Classifier:
    def __init__(self, model, directions, control_fraction=0.1):
        self.model, self.control_fraction = model.eval(), control_fraction
        # Raises if these are not the weights that the correction was learned on.
        self.handle = iid_correct.load(directions).attach(model)

    def predict(self, request_id, inputs):
        """The arm that served the request, and its logits. Safe to call from many threads."""
        is_control = zlib.crc32(request_id.encode()) % 1000 < 1000 * self.control_fraction
        with self.handle.bypassed() if is_control else nullcontext(), torch.inference_mode():
            return "original" if is_control else "corrected", self.model(inputs)


if __name__ == "__main__":
    reference, directions, *weights = sys.argv[1:]
    classifier = Classifier(iid_correct.load_model(reference, *weights), directions, 0.5)
    preprocessing = iid_correct.load(directions).preprocessing
    inputs = preprocessing.normalize(torch.rand(1, preprocessing.channels, *preprocessing.size))
    with ThreadPoolExecutor(4) as threads:
        for arm, logits in threads.map(
            lambda index: classifier.predict(f"request-{index}", inputs), range(8)
        ):
            print(arm, int(logits.argmax()))
