"""Other packages' classes that linstack knows, one row for each. None of them is ever imported.

`code_of(cls).fingerprint` gives the fingerprint of a new version. Add it only after reading that
version, since linstack will then compute the row's kind in its place.
"""

from typing import Literal, NamedTuple, TypeAlias

# `_accelerate/kinds.py` says how each of these runs.
ClassKind: TypeAlias = Literal[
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
    "piecewise-linear embeddings",
    "scvi-tools' layers",
    "scvi-tools' decoder",
    "drvi-py's layers",
    "drvi-py's decoder",
]


class MemberTensors(NamedTuple):
    """Where a layer keeps its members."""

    per_member: tuple[str, ...]  # These tensors have a row for each, unless they are vectors.
    is_rank_one: bool = False
    # If this names the attribute that counts them, the members are equal runs of each tensor.
    packed_by: str | None = None


class KnownClass(NamedTuple):
    name: str
    kind: ClassKind | None  # Without a kind, `accelerate` leaves the class as it is.
    fingerprints: str = ""  # There is one for each version, with spaces between them.
    layout: MemberTensors | None = None
    # In these packages a class of this name has the layout, whatever its code.
    packages: tuple[str, ...] = ()
    # Many classes share a helper's name. So we warn of an unknown one only if the model also has a
    # layer from its package.
    is_a_helper: bool = False


def _helper(name: str, kind: ClassKind, fingerprints: str) -> KnownClass:
    return KnownClass(name, kind, fingerprints, is_a_helper=True)


_STACKS = MemberTensors(("weight", "bias"))
_SCALES = MemberTensors(("weight", "bias"), is_rank_one=True)
_R_AND_S = MemberTensors(("r", "s", "bias"), is_rank_one=True)
_GROUPS = MemberTensors(("r_group", "s_group", "bias"), is_rank_one=True)
_PACKED = MemberTensors(("weight", "bias"), packed_by="num_estimators")
_SCVI, _TABM, _UNCERTAINTY = ("scvi", "stacked_linear"), ("tabm",), ("torch_uncertainty",)

SEQUENTIAL = _helper("Sequential", "sequential", "")
EXPERTS = KnownClass("Experts", "experts")  # `experts.py` knows these by their interface.
PIECEWISE_ENCODING = KnownClass(
    "_PiecewiseLinearEncodingImpl", None, "dfbb6bf6-778061a1", is_a_helper=True
)
LINEAR_EMBEDDINGS = KnownClass("LinearEmbeddings", None, "89bbfc3c-e06ec293", is_a_helper=True)
KNOWN_CLASSES = (
    # scvi-tools 1.5.0 to 1.5.3, and stacked-linear 0.2.0
    KnownClass("StackedLinearLayer", "stacks", "8c9b59bd-00277bb7", _STACKS, _SCVI),
    KnownClass("DecoderDRVI", "scvi-tools' decoder", "865ccf06-31bbfd3b 22b0f97b-70d2685a"),
    _helper("SplitFCLayers", "scvi-tools' layers", "95d5df96-5c280f61 818dc176-8ad7779f"),
    _helper(
        "FCLayers", "scvi-tools' layers", "95d5df96-391fbfeb 95d5df96-75ebf9ce 818dc176-88fd07e1"
    ),
    # drvi-py 0.2.2 to 0.2.8
    KnownClass("StackedLinearLayer", "transposed stacks", "7c787c0e-c9bbff61", _STACKS, ("drvi",)),
    KnownClass("DecoderDRVI", "drvi-py's decoder", "ffbb0ca7-a350c753"),
    _helper("FCLayers", "drvi-py's layers", "2e395eb8-9223305c"),
    _helper("LinearLayer", "linear", "2926fe7d-72d88ef6"),
    _helper("FreezableLayerNorm", "layer norm", "b9b45d6d-006b5934"),
    # torch-uncertainty 0.4.3 to 0.13.0, and its PackedLinear from 0.7.0
    KnownClass("BatchLinear", "rank one in blocks", "04f3eaee-1d0613bc", _GROUPS, _UNCERTAINTY),
    KnownClass("PackedLinear", "packed", "83997b72-abc5dac7", _PACKED, _UNCERTAINTY),
    KnownClass("BatchConv1d", None, "", _GROUPS, _UNCERTAINTY),
    KnownClass("BatchConv2d", None, "", _GROUPS, _UNCERTAINTY),
    KnownClass("BatchConvTranspose2d", None, "", _GROUPS, _UNCERTAINTY),
    KnownClass("PackedConv1d", None, "", _PACKED, _UNCERTAINTY),
    KnownClass("PackedConv2d", None, "", _PACKED, _UNCERTAINTY),
    KnownClass("PackedConv3d", None, "", _PACKED, _UNCERTAINTY),
    # tabm 0.0.1 to 0.0.3
    KnownClass("LinearEnsemble", "transposed stacks", "59ebe444-ef779fbc", _STACKS, _TABM),
    KnownClass("LinearBatchEnsemble", "rank one along dim 1", "dddc4023-4afd9d74", _R_AND_S, _TABM),
    KnownClass("ElementwiseAffine", "affine", "a1d27838-1d46db68", _SCALES, _TABM),
    _helper("MLPBackboneEnsemble", "blocks", "afc2c248-20718a2a"),
    _helper("MLPBackboneBatchEnsemble", "blocks", "afc2c248-a02dc97c"),
    _helper("MLPBackboneMiniEnsemble", "affine and blocks", "79e8a8a8-382df23e"),
    # The older TabM, in pytabkit 1.2.1 to 1.8.0 and AutoGluon 1.4.0 to 1.6.3
    KnownClass("NLinear", "transposed stacks", "974c03cb-54297c06", _STACKS),
    KnownClass("LinearEfficientEnsemble", "rank one along dim 1", "b0be9ce1-985497dc", _R_AND_S),
    KnownClass("ScaleEnsemble", "scale", "1c864bfe-d464f960", _SCALES),
    _helper("MLP", "blocks and output", "f698290d-1408b85e"),
    # The embeddings of numerical features in TabM and in TabR. Their stacks are not members.
    _helper("_NLinear", "transposed stacks", "a96a9ea0-9b3ecea3"),
    _helper("_NLinear", "transposed stacks by broadcasting", "73208e94-31a193cf"),
    _helper("PiecewiseLinearEmbeddings", "piecewise-linear embeddings", "7b0a6901-79036895"),
    PIECEWISE_ENCODING,
    LINEAR_EMBEDDINGS,
)
