"""Small pretrained models in folders, and runs on them."""

import torch
import transformers
from lightning import Callback

from lit_mm.families.spec import tiny_tokenizer
from tests.families.zoo import all_models, built
from tests.support import captions, train

LORA = "model.lora_rank=2", "model.freeze=[vision,projector]"


def saved_base(folder, name="idefics3", dtype=torch.bfloat16, seed=0, **options):
    processor, config = all_models()[name]()
    processor.save_pretrained(folder)
    built(config, seed).to(dtype).save_pretrained(folder, **options)
    return folder


def saved_halves(folder):
    """The overrides of a composed model. The language model's tokenizer knows no template and no image."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    vision = transformers.CLIPVisionConfig(image_size=32, patch_size=16, **shape)
    transformers.CLIPVisionModel(vision).save_pretrained(folder / "vision")
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder / "vision")
    letters = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tiny_tokenizer().backend_tokenizer.decoder
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder / "language")
    language = transformers.LlamaConfig(vocab_size=len(letters), tie_word_embeddings=True, **shape)
    transformers.LlamaForCausalLM(language).to(torch.bfloat16).save_pretrained(folder / "language")
    return "model=composed", f"model.vision={folder / 'vision'}", f"model.language={folder / 'language'}"


def on(base):
    return "model=hf", f"model.name={base}", "model.lr=1e-2", "data.codec=plain"


def run(folder, *overrides, steps=2):
    """The last checkpoint of a run on four captions, which lie beside its folder."""
    entry = folder.parent / "captions/captions.jsonl"
    if not entry.exists():
        captions(folder.parent, 4)
    data = "data=custom", f"+data.train.c.path={entry}", "data.batch_size=2", "data.max_tiles=1"
    train(folder, *data, f"trainer.max_steps={steps}", *overrides)
    return folder / "checkpoints/last.ckpt"


def held(path):
    return {name.removeprefix("model."): value for name, value in torch.load(path)["state_dict"].items()}


def assert_same_training(first, second):
    """Weights and the optimizer's state, bit for bit."""
    first, second = torch.load(first), torch.load(second)
    torch.testing.assert_close(first["state_dict"], second["state_dict"], atol=0, rtol=0)
    states = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (first, second)]
    assert states[0] and first["global_step"] == second["global_step"]
    torch.testing.assert_close(*states, atol=0, rtol=0)


def logits_of(model, processor, image):
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    with torch.no_grad():
        return model.eval()(**processor(text=[text], images=[[image]], return_tensors="pt")).logits


class Watch(Callback):
    """Keeps the model of the latest run, as training left it."""

    model = None

    def on_train_end(self, trainer, pl_module):
        Watch.model = pl_module.model


WATCH = f"+callbacks.watch._target_={__name__}.Watch"
