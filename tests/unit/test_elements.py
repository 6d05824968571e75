"""The narrow floats and the streams of bits that hold codes."""

import pytest
import torch

from sprat.formats import narrow
from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.elements import FLOAT_FIELDS, FP8, TOKEN_DTYPES, Element
from support import finite_codes

NARROW = [element for element in FLOAT_FIELDS if element.bits <= 8]
each_float = pytest.mark.parametrize("element", NARROW, ids=lambda element: element.label)


@pytest.mark.parametrize(
    ("element", "smallest", "largest"),
    [
        (Element.E3M2, 1 / 16, 28),
        (Element.E2M3, 1 / 8, 7.5),
        (Element.E2M2, 1 / 4, 7),
        (Element.E3M1, 1 / 8, 24),
        (Element.E2M1, 1 / 2, 6),
    ],
)
def test_the_ends_of_each_range(element, smallest, largest):
    values = narrow.decode(finite_codes(element), element)
    assert (values[1], values.max(), element.largest) == (smallest, largest, largest)


@pytest.mark.parametrize("element", FP8)
def test_fp8_agrees_with_torch(element):
    codes, dtype = finite_codes(element), TOKEN_DTYPES[element]
    assert torch.equal(narrow.decode(codes, element), codes.view(dtype).float())
    halves = torch.arange(1 << 16).short().view(torch.float16).float()
    values = halves[halves.abs() <= element.largest]
    assert torch.equal(narrow.encode(values, element), values.to(dtype).view(torch.uint8))


@each_float
def test_encoding_goes_to_the_nearest_code_and_ties_to_the_even_one(element):
    codes = finite_codes(element)
    assert torch.equal(narrow.encode(narrow.decode(codes, element), element), codes)
    codes = codes[: len(codes) // 2]
    values = narrow.decode(codes, element)
    ties = (values[:-1] + values[1:]) / 2
    assert torch.equal(narrow.encode(ties, element), codes[:-1] + codes[:-1] % 2)
    assert torch.equal(narrow.encode(ties.nextafter(values[:-1]), element), codes[:-1])
    assert torch.equal(narrow.encode(ties.nextafter(values[1:]), element), codes[1:])
    assert narrow.encode(torch.tensor(1e9), element) == codes[-1]


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_a_row_is_one_little_endian_number(bits):
    for k in range(1, 20):
        codes = torch.randint(1 << bits, (1, k), dtype=torch.uint8)
        number = sum(code << bits * at for at, code in enumerate(codes[0].tolist()))
        packed = pack_bits(codes, bits)
        assert bytes(packed[0].tolist()) == number.to_bytes(-(-k * bits // 8), "little")
        assert torch.equal(unpack_bits(packed, bits, k), codes)
