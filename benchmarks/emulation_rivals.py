"""What the emulator is measured against, each on as many threads as Numba has."""

import time
from pathlib import Path

import numba
import numpy as np
import torch  # Before Numba starts its threads: with the other order of their OpenMP libraries, torch is much slower.
import transformers
from numpy.typing import NDArray

_STREAM_BYTES = 1 << 30  # far more than any cache
_STREAMS = 4  # for each thread: one alone does not keep the memory busy


class Transformers:
    """A model in fp32, with a cache, that computes only the last position's logits."""

    name = "transformers"

    def __init__(self, model: str, random_weights: bool = False) -> None:
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(numba.get_num_threads())
        torch.set_grad_enabled(False)
        if random_weights:
            config = transformers.AutoConfig.from_pretrained(model)
            self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        else:
            self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def prefill_seconds(self, tokens: int) -> float:
        """The best of three, as the first pays for fresh memory."""
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self._model(torch.tensor([list(range(tokens))]), logits_to_keep=1)
            times.append(time.perf_counter() - start)
        return min(times)

    def token_seconds(self, prompt: int, tokens: int) -> float:
        """A bare greedy loop, which is a little faster than `generate`."""
        out = self._model(torch.tensor([list(range(prompt))]))
        name = "cache" if "cache" in out else "past_key_values"  # It depends on the version.
        start = time.perf_counter()
        for _ in range(tokens):
            out = self._model(out.logits[:, -1:].argmax(-1), **{name: out[name]})
        return (time.perf_counter() - start) / tokens


class LlamaCpp:
    """llama.cpp through llama-cpp-python. It runs with and without flash attention, and the faster counts."""

    name = "llama.cpp"

    def __init__(self, gguf: Path) -> None:
        from llama_cpp import Llama

        threads = numba.get_num_threads()
        options = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": 1024, "verbose": False}
        self._models = [Llama(str(gguf), flash_attn=flash, **options) for flash in (False, True)]

    def prefill_seconds(self, tokens: int) -> float:
        return self._seconds([0], [list(range(tokens))])

    def token_seconds(self, prompt: int, tokens: int) -> float:
        """The tokens are given, so no time goes to choosing them."""
        return self._seconds(list(range(prompt)), [[token] for token in range(tokens)]) / tokens

    def _seconds(self, before: list[int], passes: list[list[int]]) -> float:
        times = []
        for model in self._models:
            model.reset()
            model.eval(before)
            start = time.perf_counter()
            for ids in passes:
                model.eval(ids)
            times.append(time.perf_counter() - start)
        return min(times)


Rival = Transformers | LlamaCpp


@numba.njit(parallel=True)
def _add_up(words: NDArray[np.int64]) -> int:
    total = 0
    for part in numba.prange(len(words)):
        own = 0
        for i in range(words.shape[2]):
            for stream in range(_STREAMS):
                own += words[part, stream, i]
        total += own
    return total


def read_seconds_per_byte() -> float:
    threads = numba.get_num_threads()
    words = np.ones((threads, _STREAMS, _STREAM_BYTES // (8 * threads * _STREAMS)), np.int64)
    times = []
    for _ in range(6):
        start = time.perf_counter()
        _add_up(words)
        times.append(time.perf_counter() - start)
    return min(times) / words.nbytes
