"""Asks about an image with OpenAI's client. Start the server with --openai-port=9000."""

import base64
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:9000/v1", api_key="unused")
image = base64.b64encode((Path(__file__).parent / "media/cat.jpg").read_bytes()).decode()
content = [
    {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{image}"}},
    {"type": "text", "text": "What animal is this?"},
]
answer = client.chat.completions.create(model="smolvlm", messages=[{"role": "user", "content": content}])
print(answer.choices[0].message.content)
