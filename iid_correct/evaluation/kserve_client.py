"""An HTTP client for the Open Inference Protocol (KServe v2)."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from urllib.parse import unquote

import numpy as np
import urllib3

from iid_correct.errors import EndpointError, ParameterError
from iid_correct.onnx_graph.signature import Array, parse_signature
from iid_correct.utils.text import MAX_SUMMARY_LENGTH, summarize_exception

RETRY_POLICY = urllib3.Retry(
    total=3,
    backoff_factor=0.25,
    status_forcelist=(429, 502, 503, 504),
    allowed_methods=None,  # Inference is idempotent, so a POST can be retried.
    respect_retry_after_header=False,
    raise_on_status=False,
)
NUMPY_DTYPES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "UINT8": "u1"}
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
URL_PATTERN = re.compile(r"(https?://)(?:([^/]*)@)?([^?#]+?/v2)(/models/[^/?#]+(?:/versions/\w+)?)")


class HttpStatusError(EndpointError):
    """The server is reachable, and responded with a status other than 200."""


class KServeClient:
    """One served model. `url` has no credentials, so it can appear in messages."""

    def __init__(self, url: str, timeout: float):
        if not (match := URL_PATTERN.fullmatch(url.rstrip("/").removesuffix("/infer"))):
            raise ParameterError(
                f"{re.sub(r'//[^/]*@', '//', url)} is not a model URL. Use the form "
                "http://localhost:8000/v2/models/NAME"
            )
        scheme, credentials, api_root, model_path = match.groups()
        self.url = scheme + api_root + model_path
        self._headers = urllib3.make_headers(basic_auth=credentials and unquote(credentials))
        self._http = urllib3.PoolManager(timeout=timeout, retries=RETRY_POLICY)
        with self._translate_parse_errors():
            self._fetch_metadata(scheme + api_root)

    def run_inference(self, inputs: Array) -> tuple[Array, float]:
        """Return the class scores, and the request's latency in seconds."""
        tensor = {"name": self.signature.name, "shape": inputs.shape, "datatype": self._datatype}
        if self._supports_binary_data:
            tensor["parameters"] = {"binary_data_size": inputs.nbytes}
            request = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
            header = json.dumps(request).encode()
            body = header + inputs.tobytes()
            headers = {
                "Content-Type": "application/octet-stream",
                JSON_LENGTH_HEADER: str(len(header)),
            }
        else:
            body = json.dumps({"inputs": [tensor | {"data": inputs.ravel().tolist()}]}).encode()
            headers = {"Content-Type": "application/json"}
        start_time = time.perf_counter()
        response = self._send_request(f"{self.url}/infer", body, headers)
        latency = time.perf_counter() - start_time
        with self._translate_parse_errors():
            return self._parse_scores(response), latency

    def _fetch_metadata(self, api_root_url: str) -> None:
        metadata = self._send_request(self.url).json()
        try:
            extensions = self._send_request(api_root_url).json().get("extensions") or ()
        except HttpStatusError:  # A gateway may forward only the model's own paths.
            extensions = ()
        inputs = metadata.get("inputs") or [
            {"name": "input", "datatype": "FP32", "shape": [-1] * 4}
        ]
        specs = [(item["name"], NUMPY_DTYPES[item["datatype"]], item["shape"]) for item in inputs]
        self.signature, self._datatype = parse_signature(specs, self.url), inputs[0]["datatype"]
        self._output_names = [output["name"] for output in metadata.get("outputs") or ()]
        self._supports_binary_data = "binary_tensor_data" in extensions
        self.max_batch_size = self.signature.batch_size
        if "model_configuration" in extensions and not self.max_batch_size:
            config = self._send_request(f"{self.url}/config").json()
            self.max_batch_size = int(config["max_batch_size"]) or None

    def _parse_scores(self, response: urllib3.BaseHTTPResponse) -> Array:
        """Return the output named `logits`, or else the model's first floating-point output."""
        end = int(response.headers.get(JSON_LENGTH_HEADER, len(response.data)))
        outputs = {}
        for output in json.loads(response.data[:end])["outputs"]:
            start, end = end, end + (output.get("parameters") or {}).get("binary_data_size", 0)
            if output["datatype"].startswith("FP"):
                dtype, buffer = NUMPY_DTYPES[output["datatype"]], response.data[start:end]
                values = output["data"] if start == end else np.frombuffer(buffer, dtype)
                outputs[output["name"]] = np.array(values, np.float32).reshape(output["shape"])
        names = ("logits", *self._output_names, *outputs)
        return outputs[next(name for name in names if name in outputs)]

    def _send_request(
        self, url: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> urllib3.BaseHTTPResponse:
        """Redirects are not followed, so that images go only to the given URL."""
        method, headers = "POST" if body else "GET", self._headers | (headers or {})
        try:
            response = self._http.request(method, url, body, headers=headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            reason = summarize_exception(getattr(error, "reason", None) or error)
            raise EndpointError(
                f"{self.url} does not respond ({reason.rpartition('): ')[2]}), so nothing was "
                "scored. Check that the server is running, or raise `timeout`."
            ) from error
        if response.status != HTTPStatus.OK:
            content = response.data[:MAX_SUMMARY_LENGTH].decode(errors="replace")
            raise HttpStatusError(
                f"{url} returned status {response.status} ({content}), so nothing was scored. "
                "Check the model's name, `size` and the server's log."
            )
        return response

    @contextmanager
    def _translate_parse_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
            raise EndpointError(
                f"{self.url} did not respond as an image classifier with floating-point scores "
                f"({summarize_exception(error)}). Check that it implements the Open Inference "
                "Protocol over HTTP."
            ) from error
