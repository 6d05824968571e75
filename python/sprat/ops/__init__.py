"""Functional operators, for people who write serving engines. None of them has gradients."""

from sprat.formats.tinygemm import dequantize_tinygemm, unpack_tinygemm
from sprat.ops.compression import compress_2_4, decompress_2_4
from sprat.ops.quantized import QuantizedActivations, linear, quantize_activations
from sprat.ops.sparse import SparseActivations, sparse_linear, sparsify_activations

__all__ = [
    "QuantizedActivations",
    "SparseActivations",
    "compress_2_4",
    "decompress_2_4",
    "dequantize_tinygemm",
    "linear",
    "quantize_activations",
    "sparse_linear",
    "sparsify_activations",
    "unpack_tinygemm",
]
