import re

import pytest

from tests.support import DATA, unavailable


@pytest.mark.slow
def test_a_plain_module_learns_the_demo_questions(tmp_path, monkeypatch):
    from examples.own_model import main

    monkeypatch.chdir(tmp_path)
    assert main(400) > 0.5  # Without the image, about 0.3 is the most that can be had.


@pytest.mark.slow
def test_a_prototypical_network_learns_omniglot_from_a_few_episodes(tmp_path, monkeypatch, capsys):
    from examples.prototypical import main

    if not (DATA / "omniglot").exists():
        unavailable(f"{DATA / 'omniglot'} is missing")
    monkeypatch.chdir(tmp_path)
    main(DATA / "omniglot", episodes=40)
    error = re.search(r"the 400 trials .*: (\d+\.\d)%$", capsys.readouterr().out.splitlines()[-1])
    assert float(error[1]) < 60  # Chance gives 95%.


@pytest.mark.slow
def test_two_encoders_learn_to_match_images_and_captions(tmp_path, monkeypatch):
    from examples.contrastive import main

    monkeypatch.chdir(tmp_path)
    assert main(100) > 0.6  # Of 32 captions, only one or two fit an image.


@pytest.mark.slow
def test_the_grpo_example_starts_from_a_partly_trained_model_and_saves_its_result(tmp_path, monkeypatch, capsys):
    """Its gain takes over a minute, and docs/how-to/rewards.md has it."""
    from examples.grpo import main

    monkeypatch.chdir(tmp_path)
    main(steps=2)
    before = re.search(r"(\d\.\d\d) -> \d\.\d\d$", capsys.readouterr().out.splitlines()[-1])[1]
    assert 0.4 < float(before) < 0.9 and (tmp_path / "runs/grpo/lit_mm.json").is_file()
