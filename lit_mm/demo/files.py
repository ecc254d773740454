"""Write the demo's scenes as COCO, LLaVA and VQA files."""

import json
from pathlib import Path
from typing import Any

from lit_mm.demo.scenes import SIDE, Scene, random_scene
from lit_mm.seeding import generator

SCENES = {"train": 3000, "val": 40, "test": 120}


def write_demo(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    for split, count in SCENES.items():
        scenes = {f"{split}_{number:04d}": random_scene(generator("demo", split, number)) for number in range(count)}
        for name, scene in scenes.items():
            scene.draw().save(folder / "images" / f"{name}.jpg", quality=92, subsampling=0)
        _write(folder / f"captions_{split}.json", _coco_captions(scenes))
        _write(folder / f"chat_{split}.json", [_chat(name, scene) for name, scene in scenes.items()])
        _write(folder / f"vqa_{split}.json", [record for item in scenes.items() for record in _questions(*item)])


def _write(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content), encoding="utf-8")


def _coco_images(scenes: dict[str, Scene]) -> list[dict[str, Any]]:
    return [
        {"id": number, "file_name": f"{name}.jpg", "width": SIDE, "height": SIDE} for number, name in enumerate(scenes)
    ]


def _coco_captions(scenes: dict[str, Scene]) -> dict[str, Any]:
    captions = [{"id": n, "image_id": n, "caption": scene.caption()} for n, scene in enumerate(scenes.values())]
    return {"images": _coco_images(scenes), "annotations": captions}


def _chat(name: str, scene: Scene) -> dict[str, Any]:
    rng, turns = generator("chat", name), []
    questions = scene.questions(rng)
    for number in rng.permutation(len(questions))[:2]:
        _, question, answer = questions[number]
        turns += [
            {"from": "human", "value": question if turns else f"<image>\n{question}"},
            {"from": "gpt", "value": answer},
        ]
    return {"id": name, "image": f"{name}.jpg", "conversations": turns}


def _questions(name: str, scene: Scene) -> list[dict[str, str]]:
    return [
        {"question_id": f"{name}_{kind}", "image": f"{name}.jpg", "question": question, "answer": answer, "kind": kind}
        for kind, question, answer in scene.questions(generator("vqa", name))
    ]
