"""The kinds of card for which the image holds tiles. Another compiles the rest as it starts."""

from prong.kernels.cards import Card

# Multiprocessors, by compute capability.
_SIZES = {
    # A100.
    80: (108,),
    # RTX A4000, A4500 and A5000, RTX 3090, and A40 and RTX A6000.
    86: (48, 56, 64, 82, 84),
    # RTX 2000 and 4000 Ada, L4, RTX 4090, and L40 and RTX 6000 Ada.
    89: (22, 48, 58, 128, 142),
    # H100 PCIe, and the other H100s and H200.
    90: (114, 132),
    # B200.
    100: (148,),
    # RTX 5090, and RTX PRO 6000.
    120: (170, 188),
}


def common_cards(capability: int) -> list[Card]:
    return [Card(capability, size) for size in _SIZES[capability]]
