import pytest
import torch

from lit_mm import Pipeline
from lit_mm.errors import ConfigError
from lit_mm.models.generation import generated
from lit_mm.models.recipes import Tiny
from lit_mm.training.evaluation.evaluator import Evaluation
from tests.support import captions


def opinionated():
    torch.manual_seed(0)
    model = Tiny().build().eval()
    model.generation_config.update(do_sample=True, num_beams=2, repetition_penalty=5.0, no_repeat_ngram_size=1)
    return model


@torch.no_grad()
def test_each_token_is_the_likeliest_whatever_the_models_config_asks_for():
    model, prompt = opinionated(), torch.tensor([[40, 41, 42]])
    ids = generated(model, input_ids=prompt, max_new_tokens=40, eos_token_id=None)
    assert torch.equal(model(input_ids=ids).logits[0, 2:-1].argmax(dim=1), ids[0, 3:])
    assert len(set(ids[0].tolist())) < 43, "the model repeats nothing, so a penalty would not show"
    assert model.generation_config.repetition_penalty == 5.0


@torch.no_grad()
def test_an_entrys_options_are_used_and_the_models_are_not(tmp_path):
    def answer(model, **generation):
        entry = {**captions(tmp_path, 1), "max_new_tokens": 40, "generation": generation}
        pipeline = Pipeline(test={"e": entry}, processor="tiny", num_workers=0)
        (batch,) = pipeline.eval_loaders("test")["e"]
        (outcome,) = Evaluation(pipeline, "test").outcomes(model, "e", batch, generate=True)
        return outcome.prediction.text

    torch.manual_seed(0)
    plain = Tiny().build().eval()
    assert answer(plain) == answer(opinionated()) != answer(plain, repetition_penalty=5)


@pytest.mark.parametrize(
    ("generation", "message"),
    [
        ({"num_beam": 2}, "Did you mean 'num_beams'"),
        ({"num_beams": 0}, "generation.num_beams must be"),
        ({"temperature": 0.5}, "Also set do_sample"),
        ({"length_penalty": 2}, "Also set num_beams"),
        ("greedy", "must map options"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(generation, message):
    with pytest.raises(ConfigError, match=f"test.e: .*{message}"):
        Pipeline(test={"e": {"path": "unread.json", "generation": generation}})
