"""The parameter shapes of real models, written out so that nothing is downloaded."""

from itertools import pairwise

Shapes = dict[str, tuple[int, ...]]


def _layer(name: str, *shape: int, bias: int | None = None) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": (bias or shape[0],)}


def gpt2(width: int = 768, layers: int = 12, vocabulary: int = 50257) -> Shapes:
    shapes = {
        "transformer.wte.weight": (vocabulary, width),
        "transformer.wpe.weight": (1024, width),
    }
    for block in (f"transformer.h.{index}" for index in range(layers)):
        shapes |= _layer(f"{block}.ln_1", width) | _layer(f"{block}.ln_2", width)
        for name, rows, columns in [
            ("attn.c_attn", 1, 3),
            ("attn.c_proj", 1, 1),
            ("mlp.c_fc", 1, 4),
            ("mlp.c_proj", 4, 1),
        ]:
            shapes |= _layer(f"{block}.{name}", rows * width, columns * width, bias=columns * width)
    return shapes | _layer("transformer.ln_f", width)


def bert(prefix: str, vocabulary: int, positions: int, types: int) -> Shapes:
    tables = {"word": vocabulary, "position": positions, "token_type": types}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, 768) for name, rows in tables.items()}
    shapes |= _layer("embeddings.LayerNorm", 768)
    for block in (f"encoder.layer.{index}" for index in range(12)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= _layer(f"{block}.attention.{name}", 768, 768)
        shapes |= _layer(f"{block}.intermediate.dense", 3072, 768) | _layer(
            f"{block}.output.dense", 768, 3072
        )
        shapes |= _layer(f"{block}.attention.output.LayerNorm", 768) | _layer(
            f"{block}.output.LayerNorm", 768
        )
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def resnet50() -> Shapes:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            channels = 4 * width
    shapes = _layer("fc", 1000, 2048)
    for index, shape in enumerate(convolutions):
        shapes |= {f"conv{index}.weight": shape} | _layer(f"bn{index}", shape[0])
    return shapes


def lora_8b(rank: int = 16) -> Shapes:
    sides = [(4096, 4096)] * 2 + [(4096, 1024)] * 2 + [(4096, 14336)] * 2 + [(14336, 4096)]
    return numbered([shape for a, b in sides * 32 for shape in ((rank, a), (b, rank))])


def mlp(*widths: int) -> Shapes:
    return numbered([s for a, b in pairwise(widths) for s in ((b, a), (b,))])


def numbered(shapes: list[tuple[int, ...]]) -> Shapes:
    return {f"p{index}": shape for index, shape in enumerate(shapes)}


SINGLE = {
    "gpt2_small": gpt2(),
    "resnet50": resnet50(),
    "lora_8b": lora_8b(),
    "one_huge": numbered([(150_000_000,)]),
    "300_small": mlp(*[32] * 151),
    "10000_tiny": numbered([(8, 8), (8,)] * 5000),
    "500_groups": mlp(*[32] * 501),
    "misaligned": gpt2(512, 8, 20001),
    "gpt2_1b": gpt2(1792, 24),
}
TRIO = [bert("bert", 30522, 512, 2), gpt2(), bert("roberta", 50265, 514, 1)]
POPULATIONS = {
    "four_models": [mlp(*[2000] * 11)] * 4,
    "trio_by_name": TRIO,
    "trio_by_role": TRIO,
    "2_models": [mlp(*[2048] * 13)] * 2,
    "8_models": [mlp(*[1024] * 13)] * 8,
    "64_models": [mlp(*[512] * 7)] * 64,
    "small_mlps": [mlp(32, 64, 64, 10)] * 24,
}
BUCKETS = {
    "trio_by_name": 194,
    "trio_by_role": 18,
    **{name: len(models[0]) for name, models in POPULATIONS.items() if models is not TRIO},
}
