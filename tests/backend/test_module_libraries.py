"""ORTModule under Hugging Face's Trainer, peft and generate()."""

import copy

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from ortbridge import ORTModule, observers


def tiny_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, n_positions=32, vocab_size=40, initializer_range=0.3
    )
    config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
    config.update({"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0})
    return transformers.GPT2LMHeadModel(config)


def tiny_t5():
    config = transformers.T5Config(
        d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, vocab_size=40, eos_token_id=None
    )
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def products_left_in_pytorch(work):
    with torch.profiler.profile() as profile:
        work()
    return {"aten::mm", "aten::addmm", "aten::bmm"} & {event.name for event in profile.events()}


def trainer(model, folder):
    ids = torch.randint(1, 40, (8, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row, "not_an_argument": "dropped"} for row in ids]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def test_trainer_trains_evaluates_saves_and_resumes(tmp_path):
    plain = trainer(tiny_gpt2(), tmp_path / "plain")
    ours = trainer(ORTModule(tiny_gpt2(), strict=True), tmp_path / "ours")
    assert ours.train().training_loss == pytest.approx(plain.train().training_loss, rel=1e-4)
    assert ours.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-4)

    ours.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_close(loaded.state_dict(), plain.model.state_dict())

    ours.model.load_state_dict(tiny_gpt2().state_dict())
    trainer(ours.model, tmp_path / "ours").train(str(tmp_path / "ours" / "checkpoint-2"))
    assert_close(ours.model.state_dict(), plain.model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("outside", [True, False])
def test_lora_gives_eagers_gradients(outside, tmp_path):
    plain, ids = with_lora(tiny_gpt2()), torch.randint(1, 40, (2, 6))
    if outside:
        ours = ORTModule(with_lora(tiny_gpt2()), strict=True)
    else:
        ours = with_lora(ORTModule(tiny_gpt2(), strict=True))
    for model in plain, ours:
        model(input_ids=ids, labels=ids).loss.backward()
    assert_close(*({n: p.grad for n, p in m.named_parameters()} for m in (ours, plain)))
    assert not products_left_in_pytorch(lambda: ours(input_ids=ids, labels=ids).loss.backward())
    ours.save_pretrained(tmp_path)
    assert_close(
        peft.PeftModel.from_pretrained(tiny_gpt2(), tmp_path)(ids).logits, plain(ids).logits
    )


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        pytest.param(tiny_gpt2, [(1, 1), (1, 4), (2, 3), (3, 5), (2, 1)], marks=pytest.mark.slow),
        pytest.param(lambda: with_lora(tiny_gpt2()), [(2, 3)], marks=pytest.mark.slow),
        pytest.param(tiny_t5, [(2, 3)], marks=pytest.mark.slow),
    ],
)
def test_generate(make, shapes):
    plain = make().eval()
    ours = ORTModule(copy.deepcopy(plain), strict=True)
    for shape in shapes:
        ids = torch.randint(1, 40, shape)
        request = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 5}
        assert torch.equal(ours.generate(**request), plain.generate(**request))
    assert not products_left_in_pytorch(lambda: ours.generate(**request))


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 40}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_gradient_checkpointing_of_llama_is_compiled():
    plain, tokens = tiny_llama().train(), torch.randint(40, (2, 5))
    plain.gradient_checkpointing_enable()
    wrapped = ORTModule(copy.deepcopy(plain), strict=True)
    for model in (plain, wrapped):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (wrapped, plain)))


@pytest.mark.parametrize(("dora", "reentrant"), [(False, True), (True, False)])
def test_adapters_with_checkpointing_are_one_graph_each_way(dora, reentrant):
    base, tokens = tiny_llama(), torch.randint(40, (2, 5))
    base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(r=2, use_dora=dora, init_lora_weights=False)
    plain = peft.get_peft_model(base, config).train()
    wrapped = ORTModule(copy.deepcopy(plain), strict=True)
    with observers.observe() as observer:
        for model in (plain, wrapped):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert [graph.kind for graph in observer.graphs] == ["forward", "backward"]
    assert_close(*([p.grad for p in model.parameters()] for model in (wrapped, plain)))


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_a_speech_model_trains_with_its_ctc_loss():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    waves = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    chances = ["mask_time_prob", "layerdrop", "final_dropout", "hidden_dropout"]
    chances += ["attention_dropout", "activation_dropout"]
    config = transformers.Wav2Vec2Config(
        **sizes, **waves, **dict.fromkeys(chances, 0.0), intermediate_size=16
    )
    plain = transformers.Wav2Vec2ForCTC(config).train()
    wrapped = ORTModule(copy.deepcopy(plain), strict=True)
    sound, labels = torch.randn(2, 200), torch.tensor([[3, 4, 9], [7, 1, -100]])
    for model in (plain, wrapped):
        model(sound, labels=labels).loss.backward()
    gradients = ([p.grad for p in model.parameters()] for model in (wrapped, plain))
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.xfail(reason="transformers adds its hooks under a lock, which Dynamo cannot trace")
@torch.no_grad()
def test_hidden_states_are_no_loss_to_strict():
    plain, tokens = tiny_llama().eval(), torch.randint(40, (2, 5))
    models = ORTModule(copy.deepcopy(plain), strict=True), plain
    assert_close(*(model(tokens, output_hidden_states=True).hidden_states for model in models))
