"""LoRA adapters: PEFT's files, and the layers that apply them."""
