"""The exceptions that the package raises for problems that the caller can fix.

A message names a parameter as `name` and a public call as `name()`, with the backticks. The
command line translates those to its options and commands.
"""


class InputError(Exception):
    """Base class. The message names the cause and the next step."""


class ParameterError(InputError):
    """An argument is out of range, unknown, or in conflict with another."""


class DataError(InputError):
    """Images, labels or annotations are missing, unreadable or insufficient."""


class ModelError(InputError):
    """The model cannot be loaded, run or hooked, or does not match the correction."""


class DeviceError(InputError):
    """The requested device is unavailable."""


class FileFormatError(InputError):
    """A saved file is missing, corrupt, foreign, or of a newer format."""


class WriteError(InputError):
    """An output path cannot be written, or must not be replaced."""


class CorrectionError(InputError):
    """The correction lacks what the call needs, such as an operator or a monitor."""


class RejectionError(CorrectionError):
    """The fitted correction removes too little, or fails on real images."""


class ExportError(InputError):
    """The model cannot be exported, or the exported file failed verification."""


class EndpointError(InputError):
    """An inference server is unreachable, or its response is invalid."""


class DistributedError(InputError):
    """A collective operation failed, usually because another rank terminated."""
