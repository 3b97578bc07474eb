"""The signatures of the C kernels, as ctypes needs them."""

import ctypes
from typing import Any

from despina.engine.ops.cpu.replay import recordable

# A signature has one of these letters for each parameter.
_C_TYPES = {
    "p": ctypes.c_void_p,
    "l": ctypes.c_long,
    "i": ctypes.c_int,
    "f": ctypes.c_float,
}
NO_BIAS = (None, None, 0)  # the attention kernels' relative bias: its table, positions and reach


class Kernels:
    """The functions of the compiled `library`. Each takes its number of rows first, and returns nothing."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.replay = self._function("replay", "lpl")
        self.linear = self._kernel("linear", "lppp")
        self.mlp = self._kernel("mlp", "lpppppiiff")
        self.look_up = self._kernel("look_up", "lppp")
        self.round_to_int8 = self._function("round_to_int8", "lppplli")
        self.round_to_nested = self._function("round_to_nested", "lpppppllli")
        self.multiply_unpacked = self._kernel("multiply_unpacked", "lppppll")
        self.add_lora = self._kernel("add_lora", "lpppplllll")
        self.norm = self._kernel("norm", "lpppppplllfif")
        self.activate = self._kernel("activate", "lppplllffi")
        self.sandwich_norm = self._kernel("sandwich_norm", "lpppppppppppppplf")
        self.rotary_table = self._kernel("rotary_table", "lppplf")
        self.rotate_and_store = self._kernel("rotate_and_store", "lppppppppppplllllllliffff")
        self.attend_decodes = self._kernel("attend_decodes", "lppppppppllllffpippl")
        self.attend_prompts = self._kernel("attend_prompts", "lppppppppllllffpipplpllpi")
        self.store_latents = self._kernel("store_latents", "lppppppplllllllii")
        self.attend_latent_decodes = self._kernel("attend_latent_decodes", "lppppppplllfi")
        self.store_index_keys = self._kernel("store_index_keys", "lppppppllllllllii")
        self.choose_keys = self._kernel("choose_keys", "lpppppppppllllllli")
        self.sample = self._kernel("sample", "lpppl")
        self.route = self._kernel("route", "lppppplliillfli")
        self.experts = self._kernel("experts", "lppppppppllliiffff")
        self.convolve = self._kernel("convolve", "lpppppppppplpllli")
        self.scan = self._kernel("scan", "lpppppppppppplpllllllli")
        self.delta_gates = self._kernel("delta_gates", "lppppppll")
        self.gated_norm = self._kernel("gated_norm", "lpppplllf")
        self.sigmoid_gate = self._kernel("sigmoid_gate", "lpppplli")

    def _function(self, name: str, signature: str) -> Any:
        parameter_types = [_C_TYPES[letter] for letter in signature]
        prototype = ctypes.CFUNCTYPE(None, *parameter_types)
        return prototype((name, self.library))

    def _kernel(self, name: str, signature: str) -> Any:
        return recordable(self._function(name, signature))
