"""Other packages' classes that linstack knows, one row for each. None of them is ever imported.

`code_of(cls).fingerprint` gives the fingerprint of a new version. Add it only after reading that
version, since linstack will then compute the row's kind in its place.
"""

from typing import Literal, NamedTuple, TypeAlias

# `_interop/kinds.py` says how each of these runs.
Kind: TypeAlias = Literal[
    "sequential",
    "stacks",
    "transposed stacks",
    "transposed stacks by broadcasting",
    "experts",
    "packed",
    "rank one in blocks",
    "rank one along dim 1",
    "affine",
    "scale",
    "linear",
    "layer norm",
    "blocks",
    "affine and blocks",
    "blocks and output",
    "scvi-tools' layers",
    "scvi-tools' decoder",
    "drvi-py's layers",
    "drvi-py's decoder",
]


class Layout(NamedTuple):
    """Where a layer keeps its members."""

    per_member: tuple[str, ...]  # These tensors have a row for each, unless they are vectors.
    is_rank_one: bool = False
    # If this names the attribute that counts them, the members are equal runs of each tensor.
    packed_by: str | None = None


class Row(NamedTuple):
    name: str
    kind: Kind | None  # Without a kind, only the member verbs know the class.
    fingerprints: str = ""  # There is one for each version, with spaces between them.
    layout: Layout | None = None
    # In these packages a class of this name has the layout, whatever its code.
    packages: tuple[str, ...] = ()
    # A part is worth a word only beside a layer of its package, since many classes share its name.
    is_a_part: bool = False


def _part(name: str, kind: Kind, fingerprints: str) -> Row:
    return Row(name, kind, fingerprints, is_a_part=True)


_STACKS = Layout(("weight", "bias"))
_SCALES = Layout(("weight", "bias"), is_rank_one=True)
_R_AND_S = Layout(("r", "s", "bias"), is_rank_one=True)
_GROUPS = Layout(("r_group", "s_group", "bias"), is_rank_one=True)
_PACKED = Layout(("weight", "bias"), packed_by="num_estimators")
_SCVI, _TABM, _UNCERTAINTY = ("scvi", "stacked_linear"), ("tabm",), ("torch_uncertainty",)

SEQUENTIAL = _part("Sequential", "sequential", "")
EXPERTS = Row("Experts", "experts")  # `experts.py` knows these by their interface.
ROWS = (
    # scvi-tools 1.5.0 to 1.5.3, and stacked-linear 0.2.0
    Row("StackedLinearLayer", "stacks", "8c9b59bd-00277bb7", _STACKS, _SCVI),
    Row("DecoderDRVI", "scvi-tools' decoder", "865ccf06-31bbfd3b 22b0f97b-70d2685a"),
    _part("SplitFCLayers", "scvi-tools' layers", "95d5df96-5c280f61 818dc176-8ad7779f"),
    _part(
        "FCLayers", "scvi-tools' layers", "95d5df96-391fbfeb 95d5df96-75ebf9ce 818dc176-88fd07e1"
    ),
    # drvi-py 0.2.2 to 0.2.8
    Row("StackedLinearLayer", "transposed stacks", "7c787c0e-c9bbff61", _STACKS, ("drvi",)),
    Row("DecoderDRVI", "drvi-py's decoder", "ffbb0ca7-a350c753"),
    _part("FCLayers", "drvi-py's layers", "2e395eb8-9223305c"),
    _part("LinearLayer", "linear", "2926fe7d-72d88ef6"),
    _part("FreezableLayerNorm", "layer norm", "b9b45d6d-006b5934"),
    # torch-uncertainty 0.4.3 to 0.13.0, and its PackedLinear from 0.7.0
    Row("BatchLinear", "rank one in blocks", "04f3eaee-1d0613bc", _GROUPS, _UNCERTAINTY),
    Row("PackedLinear", "packed", "83997b72-abc5dac7", _PACKED, _UNCERTAINTY),
    Row("BatchConv1d", None, "", _GROUPS, _UNCERTAINTY),
    Row("BatchConv2d", None, "", _GROUPS, _UNCERTAINTY),
    Row("BatchConvTranspose2d", None, "", _GROUPS, _UNCERTAINTY),
    Row("PackedConv1d", None, "", _PACKED, _UNCERTAINTY),
    Row("PackedConv2d", None, "", _PACKED, _UNCERTAINTY),
    Row("PackedConv3d", None, "", _PACKED, _UNCERTAINTY),
    # tabm 0.0.1 to 0.0.3
    Row("LinearEnsemble", "transposed stacks", "59ebe444-ef779fbc", _STACKS, _TABM),
    Row("LinearBatchEnsemble", "rank one along dim 1", "dddc4023-4afd9d74", _R_AND_S, _TABM),
    Row("ElementwiseAffine", "affine", "a1d27838-1d46db68", _SCALES, _TABM),
    _part("MLPBackboneEnsemble", "blocks", "afc2c248-20718a2a"),
    _part("MLPBackboneBatchEnsemble", "blocks", "afc2c248-a02dc97c"),
    _part("MLPBackboneMiniEnsemble", "affine and blocks", "79e8a8a8-382df23e"),
    # The older TabM, in pytabkit 1.2.1 to 1.8.0 and AutoGluon 1.4.0 to 1.6.3
    Row("NLinear", "transposed stacks", "974c03cb-54297c06", _STACKS),
    Row("LinearEfficientEnsemble", "rank one along dim 1", "b0be9ce1-985497dc", _R_AND_S),
    Row("ScaleEnsemble", "scale", "1c864bfe-d464f960", _SCALES),
    _part("MLP", "blocks and output", "f698290d-1408b85e"),
    # The embeddings of numerical features in TabM and in TabR. Their stacks are not members.
    _part("_NLinear", "transposed stacks", "a96a9ea0-9b3ecea3"),
    _part("_NLinear", "transposed stacks by broadcasting", "73208e94-31a193cf"),
)
