import pytest

from segrepro.errors import InputError
from segrepro.readers.lists import ClassList, read_class_list, read_split_list
from user_folders import write

NAMES = ("background", "traffic light", "café")


@pytest.mark.parametrize(
    "text",
    [
        "background\ntraffic light\ncafé\n",
        "\ufeffbackground\r\ntraffic light\r\ncafé",
        "background\rtraffic light\rcafe\u0301\r",
        "# my classes\n\n  background \n\t\ntraffic light\xa0\ncafé\n\n",
        '"background",,\n"traffic light",,\n"café",,\n,,\n',
        "background, traffic light, café\n",
        "__ignore__\nbackground\ntraffic light\ncafé\n",
        "Pixel Value, Class\n0, background\n1, traffic light\n2, café\n",
        'sep=;\nMy classes;\n\n"id";"name"\n"2";"café"\n"0";"background"\n"1";"traffic light"\n',
        "name\tid\nbackground\t0.0\ntraffic light\t1.0\ncafé\t2.0\n",
        "0: background\n1: traffic light\n2: café\n",
        '"0","background"\n"1","traffic light"\n"2","café"\n',
        "0 - background\n1 - traffic light\n2 - café\n",
        "0|background\n1|traffic light\n2|café\n",
        "0\uff0cbackground\n1\uff0ctraffic light\n2\uff0ccafé\n",
        "0 background\n1 traffic light\n2 café\n",
        "background: 0\ncafé = 2\ntraffic light=1\n",
        'id,name,notes\n2,café,"open, or not"\n0,background,\n1,traffic light,see 3\n',
        "name;description\nbackground;all else\ntraffic light;\ncafé;a shop\n",
        "My classes\ngroup\tIdx\tRatio\tPixels\tName\n\t0\t0.5\t9\tbackground\n"
        "a\t1\t0.1\t2\ttraffic light\nb\t2\t0.4\t7\tcafé",
        ",class_id,category,name\n0,2,shop,café\n1,0,none,background\n2,1,sign,traffic light\n",
    ],
)
def test_class_lists_as_people_save_them(tmp_path, text):
    assert read_class_list(write(tmp_path / "c.txt", text)) == ClassList(NAMES, {0: 0, 1: 1, 2: 2})


@pytest.mark.parametrize(
    "text",
    [
        "# label:color_rgb:parts:actions\nbackground:0,128,0::\ntraffic light:1,2,3::\ncafé:0,0,0::\n",
        "\ufeffbackground : 0, 128, 0\r\n\r\ntraffic light:1,2,3:lamp,pole:\r\ncafé:0,0,0",
        '"background:0,128,0::"\n"traffic light:1,2,3::"\n"café:0,0,0::"\n',
        "name,r,g,b\nbackground,0,128,0\ntraffic light,1,2,3\ncafé,0,0,0\n",
        "name,r,g,b\nbackground,0.0,128.0,0.0\ntraffic light,1.0,2.0,3.0\ncafé,0.0,0.0,0.0\n",
        "name,b,g,r\nbackground,0,128,0\ntraffic light,3,2,1\ncafé,0,0,0\n",
        "0 128 0\tbackground\n1 2 3\t\ttraffic light\n0 0 0 café\n",
        "background,#008000\ntraffic light,#010203\ncafé,#000000\n",
        "name,color\nbackground,#008000\ntraffic light,#010203\ncafé,#000000\n",
        'id,name,RGB\n0,background,"(0, 128, 0)"\n1,traffic light,1 2 3\n2,café,"0,0,0"\n',
        "name,r,g,b,notes\nbackground,0,128,0,x\ntraffic light,1,2,3,y\ncafé,0,0,0,z\n",
    ],
)
def test_label_maps(tmp_path, text):
    listed = read_class_list(write(tmp_path / "labelmap.txt", text))
    assert (listed.names, listed.colours) == (NAMES, {(0, 128, 0): 0, (1, 2, 3): 1, (0, 0, 0): 2})


@pytest.mark.parametrize(
    "names",
    [
        ("<b>", "a|b", "50%", "=1+1", "person, individual", "NA", "7", "2 euro", 'a 12" disc', "[other]"),
        ("grade 1", "grade 3"),
        ("class 0", "class 1"),
        ("Background", "sky"),
        ("traffic light", "background"),
        ("Cessna 172", "Boeing 747"),
        ("wall", "label, sticker", "person, individual"),
    ],
)
def test_names_stay_text(tmp_path, names):
    assert read_class_list(write(tmp_path / "c.txt", "\n".join(names))).names == names


@pytest.mark.parametrize(
    ("text", "names", "file_ids"),
    [
        ("No Data\nwater", ("No Data", "water"), {0: 0, 1: 1}),
        ("0,background\n255,crack", ("background", "crack"), {0: 0, 255: 1}),
        ("1,a\n2,b\n255,void", ("a", "b"), {1: 0, 2: 1, 255: -1}),
        ("a:0,0,0::\nb:::\nignored:224,224,192::", ("a", "b"), {0: 0, 1: 1, 2: -1}),
    ],
)
def test_ids_and_void(tmp_path, text, names, file_ids):
    listed = read_class_list(write(tmp_path / "c.txt", text))
    assert (listed.names, listed.file_ids) == (names, file_ids)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n# nothing\n", "no classes"),
        ("name\ncat\ndog", 'line 1: "name" may be a heading'),
        ("cat\ndog\ncat", 'class "cat" more than once'),
        ("0,cat\n0,dog", 'id "0" more than once'),
        ("cat:1,2,3\ndog:1,2,3", 'colour "1,2,3" more than once'),
        ("0E+00,cat\n1E+00,dog", "line 1: cannot tell"),
        ("name,r,g,b", "may be a heading"),
        ("cat:1,2,300", "line 1: 1,2,300 is not a colour"),
        ("cat:1,2,3\ndog:1,2", "line 2"),
        ("0,cat\ndog\n2,cow", "line 2"),
        ("background\n1,cat\n2,dog", "line 1"),
        ("id,name\nn/a,cat\n1,dog", "line 2"),
        ("Pixel Value, Class\n0,\n1,", "line 2.*needs a name"),
        ("id,name,notes", "may be a heading"),
        ("My classes\nbackground\nbox", '"My classes" may be a heading or class 0.*delete.*number'),
        ("Road scenes, 2024 survey\nsky\ngrass", "may be a heading"),
        ("Shapes\nbackground\nbox", "may be a heading"),
        ("Cityscapes\n-----\nsky\ngrass", "may be a heading"),
        ("2\nsky\ngrass", "may be a heading"),
        ("what we drew:\nsky\ngrass", "may be a heading"),
        ("sky\ngrass\nsheep\n255,void", "line 1"),
        ('"sky\ngrass', "never closed"),
        ("cat:1,,3::\ndog:4,,6::", "line 1"),
        ("0,cat,4\n1,dog,5", "line 1: cannot tell the columns"),
        ("name,id,trainId\ncat,7,0\ndog,8,1", 'could be "id" or "trainId"'),
        ("sky 0\nroad 2\ncar 1", "an id or part of the name"),
        ('[\n"cat",\n"dog"\n]', "JSON or YAML"),
        ('{"0": "cat", "1": "dog"}', "JSON or YAML"),
        ("nc: 2\nnames:\n  0: cat\n  1: dog", "JSON or YAML"),
        ("0,cat\n999999999,dog", "outside"),
        pytest.param("\n".join(f"c{n}" for n in range(16_385)), "the limit is 16,384", id="too many"),
    ],
)
def test_unclear_class_lists_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=f"c.txt.*{message}"):
        read_class_list(write(tmp_path / "c.txt", text))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_named_as_the_cause(tmp_path, encoding):
    (tmp_path / "c.txt").write_bytes("café\ndog\n".encode(encoding))
    with pytest.raises(InputError, match="UTF-8"):
        read_class_list(tmp_path / "c.txt")


@pytest.mark.parametrize(
    "text",
    [
        "007\nold town/v1.2 é\n",
        "\ufeff 007 \r\n\r\nold town\\v1.2 e\u0301.JPG\r\n",
        "./007.jpg masks/007.png\n/old town/v1.2 é.jpg masks/other.png",
        'image,mask\n"007.jpg","007.png"\n"old town/v1.2 é","x"\n,\n',
        "mask,image\nm/1.png,007.jpg\nm/2.png,old town/v1.2 é.jpg",
        "My split\nid;label;Image path\n1;x;007.jpg\n2;y;old town/v1.2 é.jpg",
        "filename\n007\t1\nold town/v1.2 é\t2\n",
    ],
)
def test_split_lists_as_people_save_them(tmp_path, text):
    assert read_split_list(write(tmp_path / "val.txt", text)) == ("007", "old town/v1.2 é")


def test_an_image_listed_twice_is_refused(tmp_path):
    with pytest.raises(InputError, match='image "a" more than once'):
        read_split_list(write(tmp_path / "val.txt", "a\nb\na.jpg\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("sky\n#DIV/0!\nroad", "formula's error"), ("sky:1,2,3\nroad:4,5,6\nTotal:5,7,9", "a sum or a class")],
)
def test_what_a_spreadsheet_adds_is_no_class(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_class_list(write(tmp_path / "classes.txt", text))
    assert read_class_list(write(tmp_path / "classes.txt", "0,sky\n1,Total")).names == ("sky", "Total")
