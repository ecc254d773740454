"""Generation from which finished rows leave, against transformers' own, which runs all rows to the end."""

import pytest
import torch

from lit_mm.models.recipes import Tiny
from lit_mm.training.evaluation.confidences import generated_with_log_probs
from tests.families.zoo import all_models, built
from tests.training.test_sample_losses import batch_for

MODELS = all_models()
STEPS, PAD = 8, 0


@torch.no_grad()
def compare(model, inputs, **options):
    """The rows that the model ran at each step, and those that had not ended by then."""

    def plain(**more):
        torch.manual_seed(0)
        output = model.generate(**inputs, **options, **more, return_dict_in_generate=True, output_logits=True)
        return output.sequences[:, inputs["input_ids"].shape[1] :], torch.stack(output.logits, dim=1)

    options |= {"max_new_tokens": STEPS, "pad_token_id": PAD, "use_cache": True}
    endless, _ = plain(eos_token_id=None)
    end_ids = [int(endless[0, 1]), int(endless[-1, 4])]
    expected, logits = plain(eos_token_id=end_ids)
    ran = []
    with model.get_output_embeddings().register_forward_hook(lambda _, __, output: ran.append(len(output))):
        torch.manual_seed(0)
        ids, log_probs = generated_with_log_probs(model, **inputs, **options, eos_token_id=end_ids)
    assert torch.equal(ids, expected)
    is_end = torch.isin(expected, torch.tensor(end_ids)).long()
    running = is_end.cumsum(dim=1) - is_end == 0
    expected_log_probs = logits.log_softmax(-1).gather(2, expected[..., None])[..., 0]
    assert torch.allclose(log_probs[running], expected_log_probs[running], atol=1e-5)
    return ran, running.sum(dim=0).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_runs_only_its_unfinished_rows_for_the_same_tokens_and_probabilities(name):
    processor, config = MODELS[name]()
    # Sampled, as a model with random weights would greedily give all rows one token.
    ran, running = compare(built(config), batch_for(processor, config).generation_inputs(), do_sample=True)
    assert ran == running and len(set(ran)) > 2


@pytest.fixture
def tiny():
    torch.manual_seed(0)
    return Tiny().build().eval()


def prompts(rows):
    ids = torch.randint(40, 200, (rows, 6), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": (torch.arange(6) >= torch.arange(rows)[:, None] % 3).long()}


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 1}], ids=str)
def test_greedy_answers_and_penalties_stay_the_same(tiny, options):
    ran, running = compare(tiny, prompts(5), **options)
    assert ran == running and ran[-1] < 5


def test_a_few_finished_rows_among_many_wait_for_others(tiny):
    ran, running = compare(tiny, prompts(40), do_sample=True)
    assert set(ran) == {40} and 35 < running[-1] < 40


def test_a_cache_of_fixed_size_keeps_its_rows(tiny):
    tiny.generation_config.cache_implementation = "static"
    ran, running = compare(tiny, prompts(5), do_sample=True)
    assert set(ran) == {5} and running[-1] < 5


def test_a_prompt_that_closes_with_an_end_token_is_still_answered(tiny):
    inputs, options = prompts(3), {"max_new_tokens": STEPS, "pad_token_id": PAD}
    options["eos_token_id"] = [int(inputs["input_ids"][1, -1])]
    ids, _ = generated_with_log_probs(tiny, **inputs, **options)
    assert torch.equal(ids, tiny.generate(**inputs, **options)[:, 6:])
