"""Small models as public code writes them, each raced as written, with one import, and ported.

Each module has `Sizes`, whose defaults are the public model's but for two layers, and `work`.
"""

from benchmarks.real_models import diffusion, gemma, small_gpt, translation, vit

MODELS = vit, translation, small_gpt, gemma, diffusion


def for_accelerators(dtype="bfloat16"):
    return [model.work(model.Sizes(), dtype) for model in MODELS]


def for_cpus():
    return [model.work(model.ON_A_CPU, "float32") for model in MODELS]
