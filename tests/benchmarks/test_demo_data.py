from benchmarking import sized
from segrepro.catalog.catalog import Catalog
from segrepro.readers.dataset import open_dataset
from segrepro.readers.synthetic import demo


def test_every_demo_panorama_is_made_with_its_hha_in_five_seconds(timed):
    dataset = open_dataset(Catalog().dataset("demo"), None)
    splits = [dataset.split(name, "rgb+hha") for name in dataset.split_names]

    def generate():
        demo._scene.cache_clear()
        demo._scene_hha.cache_clear()
        for split in splits:
            for index in range(sized(len(split), 2)):
                split.image(index)

    timed("Generate every demo panorama, with its HHA", generate, 5)
