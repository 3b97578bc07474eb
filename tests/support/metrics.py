"""Reads a server's metrics port."""

import re
import urllib.request


def parameter(name):
    """For config.pbtxt."""
    return f'parameters {{ key: "{name}" value: {{ string_value: "true" }} }}'


def read_metrics(server, model):
    """By name. A histogram's buckets are under (name, edge)."""
    with urllib.request.urlopen(f"http://127.0.0.1:{server.ports[2]}/metrics") as reply:
        text = reply.read().decode()
    pattern = rf'^((?:vllm|despina):\w+){{model="{model}",version="1"(?:,le="(.*)")?}} (.*)$'
    return {
        (name, float(edge)) if edge else name: float(value)
        for name, edge, value in re.findall(pattern, text, re.MULTILINE)
    }
