from despina.model import TritonPythonModel  # noqa: F401
