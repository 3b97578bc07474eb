from despina.backend.http_front import TritonPythonModel  # noqa: F401
