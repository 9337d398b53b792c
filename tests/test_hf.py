"""save_pretrained and from_pretrained of models that hold torchpq modules."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from nn.helpers import assert_same, refining_rows
from torchpq.distributed import ShardedIndex
from torchpq.nn import (
    FlatIndex,
    HammingIndex,
    IVFPQIndex,
    PQEmbedding,
    PQIndex,
    ProductQuantizer,
    ShortlistLinear,
    VectorQuantizer,
)

transformers = pytest.importorskip("transformers")
from torchpq.hf import prepare  # noqa: E402

WIDTH, WORDS = 16, 90
TOKENS = torch.arange(2, 26).view(3, 8)


def bert(kind=transformers.BertModel):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return kind(transformers.BertConfig(vocab_size=WORDS, hidden_size=WIDTH, **sizes)).eval()


def compressed(model, m=4, bits=4):
    table = PQEmbedding.from_embedding(model.get_input_embeddings(), m, bits)
    model.set_input_embeddings(table)
    return model


def reloaded(model, folder, kind=None, saving=None, **options):
    prepare(model).save_pretrained(folder, **saving or {})
    loaded, info = (kind or type(model)).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert kind or not any(info.values())
    return loaded


def assert_equal_models(loaded, model, **inputs):
    assert_same(dict(loaded.state_dict()), dict(model.state_dict()))
    tokens = TOKENS.to(loaded.device)
    torch.testing.assert_close(loaded(tokens, **inputs)[0], model(tokens, **inputs)[0])


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": 2000}], ids=["one file", "shards"])
@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM"])
def test_a_swapped_embedding_comes_back(kind, saving, device, tmp_path):
    model = compressed(bert(getattr(transformers, kind))).to(device)
    loaded = reloaded(model, tmp_path / "first", saving=saving, device_map=device)
    assert type(loaded.get_input_embeddings()) is PQEmbedding
    assert not any(module.training for module in loaded.modules())
    assert_equal_models(loaded, model)
    loaded.tie_weights()
    loaded.save_pretrained(tmp_path / "second")
    assert_equal_models(type(model).from_pretrained(tmp_path / "second").to(device), model)


def test_a_head_may_come_and_go(tmp_path):
    base = compressed(bert())
    with_head = reloaded(base, tmp_path / "base", transformers.BertForSequenceClassification)
    assert_equal_models(with_head.bert, base)
    with_head.classifier = ShortlistLinear.from_linear(with_head.classifier)
    assert_equal_models(reloaded(with_head, tmp_path / "head", transformers.BertModel), base)


def test_a_shortlist_stays_tied_to_the_embedding(tmp_path):
    config = transformers.GPT2Config(vocab_size=WORDS, n_embd=WIDTH, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.lm_head = ShortlistLinear.from_linear(model.lm_head, hash_bits=64, k=9)
    model.lm_head.include = torch.tensor([1, 2])
    loaded = reloaded(model, tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_equal_models(loaded, model)


@pytest.mark.parametrize("decay", [0.9, None])
def test_a_vector_quantizer_comes_back(decay, tmp_path):
    model, x = bert(), torch.randn(20, WIDTH)
    model.quantizer = VectorQuantizer(WIDTH, 5, stages=2, decay=decay)
    model.quantizer(x)
    loaded = reloaded(model, tmp_path)
    assert_equal_models(loaded, model)
    torch.testing.assert_close(loaded.quantizer.train()(x), model.quantizer(x))


def test_one_module_in_several_places_stays_one(tmp_path):
    config = transformers.T5Config(
        vocab_size=WORDS, d_model=WIDTH, d_ff=8, d_kv=4, num_layers=1, num_heads=2
    )
    model = compressed(transformers.T5ForConditionalGeneration(config).eval())
    loaded = reloaded(model, tmp_path)
    assert loaded.shared is loaded.encoder.embed_tokens is loaded.decoder.embed_tokens
    assert_equal_models(loaded, model, decoder_input_ids=TOKENS)


FIELDS = {"shop": torch.int64, "gamma": torch.float32}


class Scaled(PQIndex):
    def __init__(self):
        super().__init__(WIDTH, 4, 4)
        self.scale, self.mix = nn.Parameter(torch.ones(1)), nn.Linear(WIDTH, WIDTH)


class Retriever(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.quantizer = transformers.BertModel(config), ProductQuantizer(WIDTH, 4, 4)
        self.memory = IVFPQIndex(WIDTH, 4, 4, 4, metric="cosine", rotate=True, refine=2)
        self.whole = FlatIndex(WIDTH, dtype=torch.bfloat16, fields=FIELDS)
        self.own, self.empty = Scaled(), HammingIndex(WIDTH, refine=1)
        self.post_init()

    def forward(self, input_ids, labels=None):
        x, _, loss = self.quantizer(self.bert(input_ids)[0])
        scores = self.memory(x)[0].mean() + self.own(self.own.mix(x) * self.own.scale)[0].mean()
        return (loss + scores,)


def retriever():
    model, x = bert(Retriever), torch.randn(100, WIDTH)
    model.quantizer.fit(x)
    for index in (model.memory, model.own):
        index.fit(x).add(x)
    model.own.scale.data += 1
    return compressed(model)


def test_modules_that_the_constructor_builds_come_back(device, tmp_path):
    model = prepare(retriever()).to(device)
    model.memory.add(torch.randn(7, WIDTH))  # after prepare
    model.memory.nprobe = 2
    model.save_pretrained(tmp_path)
    loaded = Retriever.from_pretrained(tmp_path, device_map=device)
    assert_equal_models(loaded, model)
    assert (type(loaded.own), loaded.memory.ntotal, loaded.memory.nprobe) == (Scaled, 107, 2)
    assert not loaded.memory.codebook.requires_grad
    assert loaded.quantizer.codebook.requires_grad
    assert loaded.memory.add(torch.randn(1, WIDTH)).tolist() == [107]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fields_come_back_whole(dtype, device, tmp_path):
    model, values = retriever(), {"shop": torch.arange(5) + 2**40, "gamma": torch.rand(5)}
    model.swapped_in = FlatIndex(WIDTH, fields=FIELDS)
    for index in (model.whole, model.swapped_in):
        index.add(torch.randn(5, WIDTH), fields=values)
    prepare(model).save_pretrained(tmp_path)
    loaded = Retriever.from_pretrained(tmp_path, device_map=device, dtype=dtype)
    for index in (loaded.whole, loaded.swapped_in):
        assert index.fields == FIELDS
        found = index.get_fields(range(5))
        torch.testing.assert_close(found, values, rtol=0, atol=0, check_device=False)


def test_an_index_of_format_version_1_comes_back(tmp_path):
    model = prepare(retriever())
    model.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for key in ("refine_bits", "rotate_to", "vector_scales", "vector_center"):
        del state["memory." + key]
    state["memory.format_version"] = torch.tensor(1)
    (tmp_path / "model.safetensors").unlink()  # as the tensors lie in it
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    memory = Retriever.from_pretrained(tmp_path).memory
    assert_same(refining_rows(memory.state_dict()), state["memory.vectors"].double())


def test_a_loaded_model_casts_and_its_indexes_do_not(tmp_path):
    model = retriever()
    for loaded in (
        reloaded(model, tmp_path, dtype=torch.bfloat16),
        reloaded(model, tmp_path).half().to(torch.bfloat16),
    ):
        assert loaded.get_input_embeddings().codebook.dtype == torch.bfloat16
        assert_same(loaded.memory.state_dict(), model.memory.state_dict())
        assert loaded(TOKENS)[0].isfinite()


def test_a_loaded_model_trains_resumes_and_saves_under_trainer(tmp_path):
    pytest.importorskip("accelerate")
    model = reloaded(retriever(), tmp_path / "start")
    before = model.get_input_embeddings().codebook.detach().clone()

    def train(model, steps, resume):
        options = {"max_steps": steps, "save_steps": 2, "use_cpu": True, "report_to": "none"}
        arguments = transformers.TrainingArguments(tmp_path / "run", **options)
        rows = [{"input_ids": row} for row in TOKENS]
        transformers.Trainer(model, arguments, train_dataset=rows).train(resume)
        return model.eval()

    train(model, 2, False)
    assert not torch.equal(model.get_input_embeddings().codebook, before)
    assert_equal_models(Retriever.from_pretrained(tmp_path / "run/checkpoint-2"), model)
    other = Retriever.from_pretrained(tmp_path / "start")
    other.memory.reset()
    assert train(other, 3, True).memory.ntotal == 100


def test_the_constructors_module_is_kept_when_only_k_differs(tmp_path):
    class Marking(Retriever):
        def __init__(self, config):
            super().__init__(config)
            self.memory.mark = "built"

    model = retriever()
    model.memory.k = 3
    prepare(model).save_pretrained(tmp_path)
    loaded = Marking.from_pretrained(tmp_path, config=model.config)
    assert (loaded.memory.mark, loaded.memory.k, loaded.memory.ntotal) == ("built", 3, 100)


def test_modules_may_be_taken_out_again(tmp_path):
    model = prepare(compressed(bert()))
    model.set_input_embeddings(nn.Embedding(WORDS, WIDTH))
    assert_equal_models(reloaded(model, tmp_path), model)


def test_a_container_that_the_constructor_does_not_build_is_refused(tmp_path):
    added, wrapped = bert(), compressed(bert())
    added.memories = nn.ModuleDict({"first": PQIndex(4, 2)})
    wrapped.set_input_embeddings(nn.Sequential(wrapped.get_input_embeddings()))
    for model, container in ((added, "ModuleDict"), (wrapped, "Sequential")):
        with pytest.raises(ValueError, match=f"lay in a {container}"):
            reloaded(model, tmp_path)


def test_what_prepare_refuses():
    with pytest.raises(ValueError, match="holds no torchpq module"):
        prepare(bert())
    with pytest.raises(TypeError, match="PreTrainedModel, got PQIndex"):
        prepare(PQIndex(4, 2))
    model = compressed(bert())
    model.memory = ShardedIndex(PQIndex(4, 2))
    with pytest.raises(ValueError, match="memory is a ShardedIndex"):
        prepare(model)
    for other in ({"quant_method": "gptq"}, transformers.FineGrainedFP8Config()):
        model.config.quantization_config = other
        with pytest.raises(ValueError, match="has a quantization_config"):
            prepare(model)


def test_what_from_pretrained_refuses(tmp_path):
    model = bert()
    model.own = Scaled()
    with pytest.raises(ValueError, match="own was a Scaled, a subclass of PQIndex"):
        reloaded(model, tmp_path)
    with pytest.raises(ValueError, match="holds no torchpq module for quantizer"):
        reloaded(compressed(bert()), tmp_path, Retriever)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    state = {key: x.clone() for key, x in state.items() if not key.endswith("codebook")}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(RuntimeError, match=r"word_embeddings cannot(.|\n)*codebook is missing"):
        transformers.BertModel.from_pretrained(tmp_path)


@pytest.mark.slow
def test_a_real_bert_in_a_new_process(tmp_path):
    name = "google-bert/bert-base-uncased"
    model = compressed(transformers.BertForMaskedLM.from_pretrained(name), 192, 8)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        "Paris is the capital of [MASK].", return_tensors="pt"
    )
    logits = model(tokens.input_ids).logits.detach()
    assert logits[0, -3].argmax() == 2605  # "france"
    prepare(model).save_pretrained(tmp_path)
    torch.save((tokens.input_ids, logits), tmp_path / "case.pt")
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["modules"]
    script = """
import sys, torch, transformers
model = transformers.AutoModelForMaskedLM.from_pretrained(sys.argv[1])
tokens, logits = torch.load(sys.argv[1] + "/case.pt")
print(torch.allclose(model(tokens).logits, logits, atol=1e-4))
"""

    def run(script):
        command, root = [sys.executable, "-c", script, tmp_path], Path(__file__).parents[1]
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)

    assert run("import torchpq.hf" + script).stdout.split() == ["True"]
    without = run(script)
    assert "Unknown quantization type, got torchpq" in without.stderr
    assert "word_embeddings.codes" in without.stderr
    assert "UNEXPECTED" in without.stderr
