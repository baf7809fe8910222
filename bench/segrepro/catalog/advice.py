"""The setting to change when a job does not fit in memory, for the plan's warning and the job's error."""

from segrepro.catalog.definitions import Recipe

SMALLER_MODEL = "Use a smaller model, or another --device."
SMALLER_IMAGE = "Label it in parts with --set window=512, or smaller with --set 'warp=[HEIGHT,WIDTH]'."
SMALLER_VIEW = (
    "Use --set input_size=SIDE if the model has that parameter, or else --set 'resize=[HEIGHT,WIDTH]' in "
    "training and --set 'warp=[HEIGHT,WIDTH]' in evaluation."
)


def smaller_step(recipe: Recipe) -> str:
    if recipe.batch_size > 1:
        return f"Use --set batch_size={recipe.batch_size // 2}, which changes the result, or a larger GPU."
    name, size = ("resize", recipe.resize) if recipe.resize and not recipe.crop else ("crop", recipe.crop)
    height, width = (side * 2 // 3 for side in size or (768, 768))
    return f"Use --set '{name}=[{height},{width}]', which changes the result, or a smaller model."
