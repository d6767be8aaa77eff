"""The sizes that the sampler's programs are compiled for. None of them depends on timing."""

import dataclasses

from pcsd_jax.hardware.choices import Choices

CACHE_BLOCK = 256  # positions that are read or copied at a time


@dataclasses.dataclass(frozen=True)
class SamplerShape:
    """A slot is the room in the KV cache for one prompt and its response."""

    slots: int  # on each device
    max_prompt: int
    max_response: int
    sync_tokens: int = 8  # decoded between visits to the host
    recurrent: bool = False  # whether the model has recurrent layers, whose slots cannot be rewound to any token

    @property
    def is_small(self) -> bool:
        """Whether a slot is a single block. Then compiling takes longer than sampling, so programs are few."""
        return self.max_prompt + self.max_response <= CACHE_BLOCK

    @property
    def chunk(self) -> int:
        """Prompts are prefilled in chunks of this many tokens, and only a prompt's last chunk is padded."""
        return 16 if self.is_small else 32

    @property
    def capacity(self) -> int:
        """Positions in a slot. The padding of a prompt's last chunk must fit too."""
        longest = self.max_prompt + max(self.max_response, self.chunk)
        return longest + -longest % min(CACHE_BLOCK, longest)

    def prefill_sizes(self, choices: Choices, devices: int) -> tuple[int, ...]:
        """The tokens that each device takes in a prefill program, largest first.

        The largest is just enough that multiplying by the weights takes longer than reading them.
        """
        if self.is_small:
            return (256,)
        if choices.samples_few_rows:
            return 256, 64
        return (1024 // devices, 256) if devices <= 2 else (256,)

    def decode_widths(self, choices: Choices) -> tuple[int, ...]:
        """The slots that each device takes in a decode program, largest first.

        An accelerator spends its time on reading the weights, so fewer slots would be no faster there. A CPU takes
        as long for 2 rows as for 8, but little more than half of that for a single one.
        """
        if self.is_small or not choices.samples_few_rows:
            return (self.slots,)
        return self.slots, *(width for width in (max(8, self.slots // 4), 1) if width < self.slots)
