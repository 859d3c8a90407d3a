"""A mapping as a pipeline of stages, for a simulation that needs the time of any pass."""

from waferscale.mapper.batching import request_time
from waferscale.mapper.problem import Mapping
from waferscale.mapper.stage_model import Cycles, model_of


class Pipeline:
    """The seconds that each stage of a mapping takes for one pass, as its Program would. Answers are remembered."""

    def __init__(self, mapping: Mapping) -> None:
        time, self._model, self._clock = request_time(mapping), model_of(mapping), mapping.problem.hardware.clock_hz
        self.microbatch, self.chunk, self._product = (
            time.batching.microbatch,
            time.batching.chunk,
            time.batching.product,
        )
        self.flight_s = time.decode_pass.flight / self._clock
        """A decode pass spends this long off the wafers, where it holds up no stage."""

    def decode_s(self, tokens: int, context: int) -> Cycles:
        """Time a decode pass of up to `microbatch` users, each attending to `context` tokens."""
        return self._model.use(tokens, context).busy / self._clock

    def prefill_s(self, tokens: int, position: int) -> Cycles:
        """Time up to `chunk` tokens of one prompt, after `position` others that are in the KV cache."""
        return self._model.use(tokens, position + tokens, self._product).busy / self._clock
