"""Defines `maxdeck models`."""

from maxdeck.cli.options import JsonFlag
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.engine.text import count


def models(as_json: JsonFlag = False) -> None:
    """List the built-in presets that model_name accepts.

    Examples:
      maxdeck models
    """
    from maxdeck.engine.config.architecture import media_presets, preset_files
    from maxdeck.engine.config.video import video_presets
    from maxdeck.engine.plan.manifest import preset_manifests

    manifests = preset_manifests()
    rows = [
        (name, manifests[name].family, manifests[name].parameters, file.verified_against)
        for file in preset_files()
        for name in file.presets
    ]
    rows += [(x, manifests[x].family, manifests[x].parameters, "diffusers WanPipeline") for x in video_presets()]
    columns = ("name", "family", "parameters", "verified_against")
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print_table(columns, [(name, family, count(size), reference) for name, family, size, reference in rows])
        say(f"With use_multimodal=true these also have vision or audio encoders: {', '.join(media_presets())}.")
