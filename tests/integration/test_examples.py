"""The examples run, and pass their own checks."""

import re
import shutil

import huggingface_hub
import pytest

from tests.support.programs import run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
PLATFORMS = pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def example(name, *arguments, platform="cpu"):
    return run(f"examples/{name}.py", *arguments, JAX_PLATFORMS=platform)


@PLATFORMS
@pytest.mark.parametrize("name", ["prefill", "sharded_prefill", "long_context"])
def test_attention_alone(name, platform):
    assert re.search(r"0\.0\d+", example(name, platform=platform))


@PLATFORMS
def test_training(platform):
    output = example("train", "--steps=20", "--tokens=256", platform=platform)
    ours, theirs = ([*map(float, pair)] for pair in re.findall(r"from (\S+) to (\S+),", output))
    assert ours[1] < 0.7 * ours[0]
    assert ours == pytest.approx(theirs, abs=0.05)


@PLATFORMS
def test_serving_random_weights(platform):
    output = example("generate", "--model=random", "--tokens=20", "--check", platform=platform)
    assert "tokens per second" in output
    assert "are within 0.0" in example("rank_items", "--model=random", platform=platform)


@PLATFORMS
def test_the_speed_of_decoding(platform):
    sizes = "--shape=tiny", "--cached=100", "--steps=3"
    output = example("decoding_speed", *sizes, platform=platform)
    assert re.findall(r"(\S+): \d+ tokens per second", output) == ["jax_fmha", "jax.nn"]


@PLATFORMS
def test_top_k_attention_retrieves_once_its_indexer_is_trained(platform):
    output = example("top_k", platform=platform)
    untrained, *others = (float(each) for each in re.findall(r"(\S+)% with the indexer's", output))
    assert untrained < 30
    others += map(float, re.findall(r"(\S+)%(?: with all|, and| as in)", output))
    assert len(others) == 7
    assert min(others) > 95


@PLATFORMS
def test_the_speed_of_top_k_attention(platform):
    output = example("top_k_speed", "--chunk=16", "--tokens", "100", "256", platform=platform)
    assert re.findall(r"(\d+) tokens: dense .* times as fast", output) == 2 * ["100", "256"]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            (folder / name).symlink_to(huggingface_hub.hf_hub_download(MODEL, name))
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    yield folder
    shutil.rmtree(folder)


def test_a_pretrained_model_answers_and_ranks(model_folder):
    output = example("generate", "--tokens=10", "--check")
    assert "Paris" in output
    assert re.search(r"\b(\d+) of \1 tokens are those of the dense model", output)
    assert re.search(
        r"France is\n +-[\d.]+  Paris", example("rank_items", f"--model={model_folder}")
    )


@PLATFORMS
def test_t5_translates_as_with_a_dense_bias(platform):
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(T5, name)
    except OSError as error:
        pytest.skip(f"{T5} cannot be downloaded: {error}")
    output = example("t5", platform=platform)
    assert "Das Haus ist wunderbar" in output
    assert output.count("of those with a dense bias") == 3
