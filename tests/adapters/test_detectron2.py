import pytest
import torch

from outside_models import as_array, assert_same_mask, built, define, failures, mask_of, photo, spec_of
from segrepro.errors import InputError
from user_folders import write

pytestmark = pytest.mark.detectron2

BASE = """
VERSION: 2
MODEL:
  META_ARCHITECTURE: SemanticSegmentor
  DEVICE: cpu
  PIXEL_MEAN: [90.0, 116.0, 140.0]
  PIXEL_STD: [50.0, 57.0, 64.0]
  BACKBONE: {FREEZE_AT: 0}
  RESNETS: {NORM: BN, STEM_OUT_CHANNELS: 8, RES2_OUT_CHANNELS: 16, WIDTH_PER_GROUP: 4}
  SEM_SEG_HEAD: {NUM_CLASSES: 3, CONVS_DIM: 32, PROJECT_CHANNELS: [32]}
INPUT: {MIN_SIZE_TEST: 64, MAX_SIZE_TEST: 128}
"""
FPN = """
_BASE_: base.yaml
MODEL:
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  RESNETS: {OUT_FEATURES: [res2, res3, res4, res5]}
  FPN: {IN_FEATURES: [res2, res3, res4, res5], OUT_CHANNELS: 16}
"""
DEEPLAB = """
_BASE_: base.yaml
MODEL:
  BACKBONE: {NAME: build_resnet_deeplab_backbone}
  RESNETS: {OUT_FEATURES: %(features)s, RES5_DILATION: 2, STEM_TYPE: basic}
  SEM_SEG_HEAD: {NAME: %(head)s, IN_FEATURES: %(features)s, COMMON_STRIDE: %(stride)d, ASPP_CHANNELS: 32}
INPUT: {FORMAT: RGB}
"""
CONFIGS = {
    "fpn": FPN,
    "deeplabv3": DEEPLAB % {"head": "DeepLabV3Head", "features": "[res5]", "stride": 16},
    "deeplabv3+": DEEPLAB % {"head": "DeepLabV3PlusHead", "features": "[res2, res5]", "stride": 4},
}


def definition(folder, config=FPN, top="", more=""):
    write(folder / "base.yaml", BASE)
    write(folder / "config.yaml", config)
    adapter = 'adapter = "segrepro.adapters.detectron2:Detectron2"'
    return define(folder, f'{adapter}\n{top}\n[parameters]\nconfig_path = "config.yaml"\n{more}')


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_gives_the_default_predictors_masks_and_keeps_the_contract(tmp_path, kind):
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor
    from detectron2.projects.deeplab import add_deeplab_config

    toml = definition(tmp_path, CONFIGS[kind], top='weights = "theirs.pth"')
    settings = get_cfg()
    add_deeplab_config(settings)
    settings.merge_from_file(str(tmp_path / "config.yaml"))
    torch.manual_seed(0)
    predictor = DefaultPredictor(settings)

    def their_scores(images):
        return predictor(as_array(images.flip(1)))["sem_seg"]

    predictor.model.sem_seg_head.predictor.bias.data -= their_scores(photo()).mean((1, 2))
    DetectionCheckpointer(predictor.model, str(tmp_path)).save("theirs")
    ours = built(toml)
    for images in photo(64, 96), photo(64, 85), photo(45, 70):
        assert_same_mask(mask_of(ours, images), their_scores(images).argmax(0))
    assert ours.predict(photo(64, 96)).scores["main"].shape[2] <= 16
    (tmp_path / "base.yaml").unlink()  # the round trip must not need it
    assert failures(ours, spec_of(toml)) == []


def test_deeplab_with_pooling_windows_takes_any_size(tmp_path):
    crop = 'config.INPUT.CROP = { ENABLED = true, TYPE = "absolute", SIZE = [32, 48] }'
    assert mask_of(built(definition(tmp_path, CONFIGS["deeplabv3"], more=crop)), photo()).shape == (45, 70)


def test_a_config_runs_no_code(tmp_path):
    tagged = f"{FPN}SEED: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]"
    with pytest.raises(InputError, match="no Python tags"):
        built(definition(tmp_path, tagged))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('config.MODEL.WEIGHTS = "R-50.pkl"', "starts from R-50.pkl, which is not loaded"),
        ('config.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"', "Choose a SemanticSegmentor"),
        ("config.MODEL.TYPO = 1", "MODEL.TYPO"),
    ],
)
def test_faults_name_their_fix(tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        built(definition(tmp_path, more=more))


def test_the_model_zoos_semantic_fpn_builds(tmp_path):
    from detectron2.model_zoo import get_config_file

    toml = definition(tmp_path, f"_BASE_: {get_config_file('Misc/semantic_R_50_FPN_1x.yaml')}")
    with torch.device("meta"):
        assert built(toml, classes=54, pretrained=False).network.sem_seg_head.predictor.out_channels == 54
