"""`lit-mm verify`: check that a model is fed correctly. Exits with 1 unless all that the settings use holds."""

import json

from lit_mm.cli.compose import add_config_dir, compose
from lit_mm.cli.help import parser_for
from lit_mm.errors import ConfigError


def main() -> None:
    parser = parser_for("verify", __doc__, "HuggingFaceTB/SmolVLM-256M-Instruct", "tiny data.packing=true --weights")
    parser.add_argument("model", metavar="MODEL", help="a hub name, a model's folder, or `tiny`")
    parser.add_argument(
        "overrides", nargs="*", metavar="WORD", help="the settings of a training run; its datasets are not read"
    )
    parser.add_argument("--weights", action="store_true", help="use the real weights, not a shrunken random copy")
    add_config_dir(parser)
    arguments = parser.parse_intermixed_args()
    name = arguments.model
    if name.startswith(("model=", "model.", "data=", "data.", "experiment=")) and "=" in name:
        raise ConfigError(f"name the model before the overrides, as in: lit-mm verify OWNER/NAME {name}")
    chosen = ["model=tiny"] if name == "tiny" else ["model=hf", f"model.name={json.dumps(name, ensure_ascii=False)}"]
    settings = compose(["data=custom", *chosen, *arguments.overrides], arguments.config_dir).settings
    from lit_mm.tools.verify.verify import verify_settings

    if verify_settings(settings, settings.model.get("name", name), arguments.weights).faults:
        raise SystemExit(1)
