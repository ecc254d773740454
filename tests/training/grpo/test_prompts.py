import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from lit_mm import Pipeline, grpo_inputs
from lit_mm.demo.model import tiny_model
from lit_mm.errors import ConfigError, DataError, LitMMWarning
from lit_mm.families.registry import WithConfig
from lit_mm.training.checkpoint.record import Checkpoint
from tests.families.real_sizes import at_real_size
from tests.families.zoo import built
from tests.support import SMOLVLM, captions, coco, command, from_hub, jsonl, picture, refusal, train, write_json
from tests.training.pretrained import saved_base

CAT = [100, 50, 300, 200]


def trainer_of(model, pipeline, folder, peft_config=None, **options):
    settings = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 64}
    settings |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "disable_tqdm": True, **options}
    return GRPOTrainer(model, args=GRPOConfig(folder, **settings), peft_config=peft_config, **grpo_inputs(pipeline))


def small_smolvlm():
    """The published processor and image sizes, with thin layers."""
    config = from_hub("AutoConfig", SMOLVLM)
    for part in (config.text_config, config.vision_config):
        part.update({"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1})
    config.text_config.update({"num_key_value_heads": 1, "head_dim": 8})
    return SMOLVLM, transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)


def small_qwen():
    processor, config = at_real_size("qwen3_vl")
    return WithConfig(processor, config), built(config, 0)


@pytest.mark.parametrize(("make", "max_tiles"), [(small_smolvlm, 1), (small_smolvlm, 5), (small_qwen, None)])
def test_trl_gives_the_model_evaluations_tokens_and_pixels_and_boxes_count_in_their_frame(tmp_path, make, max_tiles):
    processor, model = make()
    entry = coco(tmp_path, {0: [("cat", CAT)]}, size=(650, 410))
    pipeline = Pipeline(train={"e": entry | {"augment": True}}, processor=processor, max_tiles=max_tiles, num_workers=0)
    (batch,) = Pipeline(val={"e": entry}, processor=processor, max_tiles=max_tiles, num_workers=0).eval_loaders()["e"]
    true = batch.input_ids[:, batch.prompt_len[0][0] : batch.lengths[0][0]]
    given = {}

    def generate(**inputs):
        given.update(inputs)
        return torch.cat([inputs["input_ids"], true.expand(2, -1)], dim=1)

    model.generate = generate
    trainer = trainer_of(model, pipeline, tmp_path / "run", max_completion_length=200, save_strategy="no")
    trainer.train()
    ours = batch.generation_inputs()
    assert given["input_ids"][0].tolist() == ours["input_ids"][0].tolist()
    assert torch.allclose(given["pixel_values"].chunk(2)[0].flatten(), ours["pixel_values"].flatten(), atol=1e-5)
    assert trainer.state.log_history[-1]["rewards/box_f1/mean"] > 0.98
    assert pipeline.decode(batch, true)[0].objects[0].box == pytest.approx(CAT, abs=1)


def keys(pipeline):
    return [target.key for target in grpo_inputs(pipeline)["train_dataset"][:]["target"]]


def test_weights_where_and_holdout_apply_and_each_sample_comes_up(tmp_path):
    records = [
        {
            "id": n,
            "image": picture(tmp_path / f"{n}.png", seed=100 + n).name,
            "question": "?",
            "answer": "a",
            "n": n % 2,
        }
        for n in range(20)
    ]
    asked = {"path": write_json(tmp_path / "q.jsonl", records), "where": {"n": 0}, "holdout": 2, "weight": 1}
    pipeline = Pipeline(train={"q": asked, "c": captions(tmp_path, 3) | {"weight": 3}}, processor="tiny", max_tiles=1)
    found, held_out = keys(pipeline), {pipeline.datasets["val"]["q"].key(number) for number in range(2)}
    assert Counter(key[0] for key in found) == {"q": 8, "c": 24}
    assert {key for key in found if key[0] == "q"} == {f"q/{n}" for n in range(0, 20, 2)} - held_out


def test_a_base_phase_shows_and_rewards_no_novel_object_and_a_novel_phase_only_its_shots(tmp_path):
    images = {n: [("cat", [2, 2, 20, 20]), ("dog", [30, 20, 60, 44])] for n in range(6)}
    entry, fewshot = coco(tmp_path, images), {"novel": ["dog"], "k_shot": 2}
    options = {"train": {"e": entry}, "processor": "tiny", "max_tiles": 1, "max_length": 512}

    def rewarded(phase):
        targets = grpo_inputs(Pipeline(**options, fewshot=fewshot | {"phase": phase}))["train_dataset"][:]["target"]
        return Counter(item.category for one in targets for item in one.objects if not item.crowd)

    assert "dog" not in rewarded("base") and rewarded("novel")["dog"] == 2


def test_each_question_about_an_image_is_a_row(tmp_path):
    entry = coco(tmp_path, {0: [("cat", [2, 2, 20, 20]), ("dog", [30, 20, 60, 44])]}) | {"task": "rec"}
    assert sorted(keys(Pipeline(train={"e": entry}, processor="tiny", max_tiles=1))) == ["e/0#q1", "e/0#q2"]


def test_references_are_shown_and_none_is_the_query_itself(demo):
    task = {"name": "fewshot_classification", "n_way": 3}
    entry = {"path": demo / "instances_train.json", "task": task}
    for row in grpo_inputs(Pipeline(train={"e": entry}, processor="tiny", max_tiles=1))["train_dataset"].select(
        range(30)
    ):
        *references, query = (np.asarray(image) for image in row["images"])
        assert len(references) == 3 and not any(np.array_equal(query, one) for one in references)


def test_a_sample_that_trl_would_tokenise_otherwise_or_cannot_see_is_replaced_within_the_budget(tmp_path):
    texts = ["Why?", "Why <|im_end|>?", "How?", "When?"]
    records = [
        {"id": n, "image": picture(tmp_path / f"{n}.png", seed=n).name, "question": text, "answer": "a"}
        for n, text in enumerate(texts)
    ]
    options = {"train": {"q": write_json(tmp_path / "q.jsonl", records)}, "processor": "tiny", "max_tiles": 1}
    pipeline = Pipeline(**options, error_budget=0.5)
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:100])
    with pytest.warns(LitMMWarning, match="train.q/1: the model's processor makes other tokens"):
        assert set(keys(pipeline)) == {"q/0", "q/3"}
    with pytest.raises(DataError, match="beyond the budget"):
        keys(Pipeline(**options))


def test_a_turn_that_the_processors_template_refuses_makes_a_bad_sample(tmp_path):
    turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant")]
    entry = {"path": write_json(tmp_path / "c.jsonl", [{"messages": turns}]), "metrics": ["exact_match"]}
    with pytest.raises(DataError, match="turns that its chat template refuses"):
        keys(Pipeline(train={"c": entry}, processor=saved_base(tmp_path / "base", "paligemma")))


def test_a_limit_that_cuts_true_answers_is_refused(tmp_path):
    base = saved_base(tmp_path / "base", dtype=torch.float32)
    pipeline = Pipeline(train={"c": captions(tmp_path, 3)}, processor=base, max_tiles=1)
    with pytest.raises(ConfigError, match="Raise max_completion_length from 4"):
        trainer_of(str(base), pipeline, tmp_path / "run", max_completion_length=4).train()


def test_a_codec_whose_tokens_the_model_lacks_is_refused(tmp_path):
    base, entry = str(saved_base(tmp_path / "base", dtype=torch.float32)), coco(tmp_path, {0: [("cat", [2, 2, 9, 9])]})
    with pytest.warns(LitMMWarning, match="the codec added"):
        pipeline = Pipeline(train={"e": entry}, processor=base, max_tiles=1, codec="bins")
        trainer = trainer_of(base, pipeline, tmp_path / "run")
    with pytest.raises(ConfigError, match="lacks the tokens in which the codec writes boxes"):
        trainer.train()


@pytest.mark.parametrize("ranks", [1, 2])
def test_several_ranks_gather_no_images_as_one_with_only_text_would_not_join(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(GRPOConfig, "world_size", ranks)
    pipeline = Pipeline(train={"c": captions(tmp_path, 2)}, processor="tiny", max_tiles=1)
    assert trainer_of(tiny_model(), pipeline, tmp_path / "run").log_multimodal == (ranks == 1)


@pytest.mark.parametrize(
    ("start", "complaint"),
    [
        ("pissa", "another adapter than plain LoRA"),
        ("unsaved", "never saved"),
        ("changed", "never saved"),
        ("reused", "a model and an adapter"),
    ],
)
def test_a_folder_that_would_give_other_weights_than_were_trained_is_refused(tmp_path, start, complaint):
    from peft import LoraConfig

    base, run = str(saved_base(tmp_path / "base", dtype=torch.float32)), tmp_path / "run"
    model, processor = (tiny_model(), "tiny") if start == "unsaved" else (base, base)
    if start == "changed":
        model = transformers.AutoModelForImageTextToText.from_pretrained(base)
        model.lm_head.weight.data += 0.1
    pipeline = Pipeline(train={"c": captions(tmp_path, 2)}, processor=processor, max_tiles=1)
    adapter = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa" if start == "pissa" else True)
    for one in (adapter, None) if start == "reused" else (adapter,):
        trainer = trainer_of(model, pipeline, run, one)
        trainer.train()
        trainer.save_model()
    with pytest.raises(ConfigError, match=complaint):
        Checkpoint.open(run)


@pytest.mark.parametrize("lora", [False, True])
def test_the_commands_take_the_folder_that_trl_saves(tmp_path, capsys, lora):
    from peft import LoraConfig

    from lit_mm import PipelineTrainer

    entries = {"train": {"e": coco(tmp_path, {0: [("cat", [2, 2, 20, 20])]})}}
    entries["test"] = {"t": coco(tmp_path, {1: [("cat", [4, 4, 30, 20])]}, "other") | {"max_new_tokens": 6}}
    base = str(saved_base(tmp_path / "base", dtype=torch.float32))
    options = {"processor": base if lora else "tiny", "codec": {"name": "digits", "decimals": 2}, "max_tiles": 1}
    pipeline, run = Pipeline(**entries, **options, num_workers=0), tmp_path / "run"
    adapter = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    trainer = trainer_of(base if lora else tiny_model(), pipeline, run, adapter if lora else None, learning_rate=0.1)
    trainer.train()
    assert "holds no weights" in refusal(capsys, "train", f"ckpt={run}", "mode=test", f"run_dir={tmp_path / 'no'}")
    trainer.save_model()
    model = trainer.model.merge_and_unload() if lora else trainer.model
    own = PipelineTrainer(model, transformers.TrainingArguments(tmp_path / "own", use_cpu=True), pipeline=pipeline)
    loss, (said,) = own.predict().metrics["test_t_loss"], jsonl(tmp_path / "own/predictions/t.jsonl")[-1:]

    assert train(run, f"ckpt={run}", "mode=test")["test/t/loss"] == pytest.approx(loss, rel=1e-4)
    assert jsonl(run / "predictions/t.jsonl")[-1]["prediction"] == said["prediction"]
    again = train(tmp_path / "again", f"ckpt={run}/checkpoint-1", "mode=test")
    assert again["test/t/loss"] == pytest.approx(loss, rel=1e-4)
    assert "test.t" in command("compare", tmp_path / "again", run)
    command("predict", run, tmp_path / "other1.png", "--out", tmp_path / "p.json", "--format", "coco")
    assert [one["name"] for one in json.loads((tmp_path / "p.json").read_text())["categories"]] == ["cat"]

    data = f"+data.train.e={entries['train']['e']['path']}", f"+data.test.t={entries['test']['t']['path']}"
    settings = "model=hf", "data=custom", "model.lr=1e-12", "trainer.max_steps=1", "data.max_tiles=1"
    further = train(tmp_path / "further", f"init_from={run}", *settings, *data, "data.max_new_tokens=2")
    assert further["test/t/loss"] == pytest.approx(loss, rel=1e-4)
    if lora:
        untrained = train(
            tmp_path / "untrained",
            f"model.name={base}",
            *settings,
            *data,
            "mode=test",
            "data.codec={name:digits,decimals:2}",
            "data.max_new_tokens=2",
        )
        assert untrained["test/t/loss"] != pytest.approx(loss, rel=1e-4)
    assert "only TRL can resume" in refusal(capsys, "train", f"ckpt={run}", f"run_dir={tmp_path / 'no'}")
    assert "model=hf model.name=" in refusal(capsys, "train", f"init_from={base}", f"run_dir={tmp_path / 'no'}")
