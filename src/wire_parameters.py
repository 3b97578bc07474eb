"""The request parameters that Despina's own programs send to a model. They need no input in config.pbtxt."""

PARAMETER_PREFIX = "despina_"
# True in the gateway's calls. They get an error's kind, a few further outputs, and can be aborted by id.
GATEWAY_PARAMETER = "despina_gateway"
# True in the unary proxy's calls. backend/bls.py says what that changes.
PROXY_PARAMETER = "despina_proxy"
# A control message, as JSON. backend/control.py answers it.
CONTROL_PARAMETER = "despina_control"
