"""Stands in for Triton's ONNX Runtime back end, so that an exported config loads unchanged."""

import json

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        path = "{model_repository}/{model_version}/model.onnx".format(**arguments)
        self.session = onnxruntime.InferenceSession(path)
        self.outputs = [
            tensor["name"] for tensor in json.loads(arguments["model_config"])["output"]
        ]

    def execute(self, requests):
        return [
            self.answer({tensor.name(): tensor.as_numpy() for tensor in one.inputs()})
            for one in requests
        ]

    def answer(self, inputs):
        arrays = self.session.run(self.outputs, inputs)
        return triton.InferenceResponse([*map(triton.Tensor, self.outputs, arrays)])
