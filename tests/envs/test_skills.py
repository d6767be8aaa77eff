import json
import re

import pytest

from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.skills import SkillLibrary
from pcsd_jax.errors import UserError

FILES = {name: f"{name}.md" for name in ("general_skills", "short", "long", "rest")}
TYPES = {"pick": "short", "pick_two": "long", "other": "rest"}
KEYWORDS = {"pick": ["tea", "c++"], "pick_two": ["running shoes", "tea"], "other": []}


def write(folder, encoding="utf-8", **changes):
    folder.mkdir(exist_ok=True)
    for name, file in FILES.items():
        (folder / file).write_bytes(f"{name} é {{x}}\r\n".encode(encoding))
    mapping = {"skill_files": FILES, "task_to_skill": TYPES, **changes}
    (folder / "skill_mapping.json").write_bytes(json.dumps(mapping).encode(encoding))
    return folder


def chosen(library, task_type, text=""):
    return [part.split()[0] for part in library.for_task(Task("id", task_type, text)).split("\n\n")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_general_rules_come_first(tmp_path, encoding):
    library = SkillLibrary.load(write(tmp_path / "my skills", encoding))
    assert library.general == "general_skills é {x}"
    assert library.for_task(Task("id", "pick")) == "general_skills é {x}\n\nshort é {x}"


@pytest.mark.parametrize("types", [TYPES, dict(reversed(TYPES.items()))])
def test_the_longest_prefix_wins(tmp_path, types):
    library = SkillLibrary.load(write(tmp_path, task_to_skill=types))
    assert chosen(library, "pick_two_obj") == ["general_skills", "long"]
    assert chosen(library, "pick_one_obj") == ["general_skills", "short"]


@pytest.mark.parametrize(
    ("task_type", "text", "skill"),
    [
        ("shop", "Green TEA, please", "short"),
        ("shop", "a c++ book", "short"),
        ("shop", "red running shoes", "long"),
        ("shop", "a steak for the team", "rest"),
        ("pick_two", "tea", "long"),
    ],
)
def test_keywords_are_whole_words_and_yield_to_the_type(tmp_path, task_type, text, skill):
    library = SkillLibrary.load(write(tmp_path, task_keywords=KEYWORDS))
    assert chosen(library, task_type, text) == ["general_skills", skill]


def library_with(folder, first, second=()):
    """The keywords `first` choose the skill "short" and `second` choose "long". Any other text gets "rest"."""
    return SkillLibrary.load(write(folder, task_keywords={"pick": list(first), "pick_two": list(second)}))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("shirt", "shirts"),
        ("dress", "dresses"),
        ("watch", "watches"),
        ("tomato", "tomatoes"),
        ("accessory", "accessories"),
        ("hoodie", "hoodies"),
        ("tv", "TVs"),
        ("men's", "mens"),
        ("men's shirt", "Men’s Shirts"),
        ("kid", "kids'"),
        ("running shoe", "running  shoes"),
        ("pair of glasses", "pairs of glasses"),
        ("t-shirt", "t shirts"),
        ("clean", "cleaning"),
        ("chop", "chopped"),
    ],
)
def test_keywords_match_inflected_forms_both_ways(tmp_path, one, other):
    for keyword, written in [(one, other), (other, one)]:
        assert chosen(library_with(tmp_path, [keyword]), "shop", f"Find me {written}, please")[1] == "short"


@pytest.mark.parametrize(
    ("keyword", "text"),
    [
        ("hat", "that hates"),
        ("men", "women"),
        ("pant", "pantry"),
        ("toes", "to"),
        ("glass", "glas"),
        ("running shoes", "running, shoes"),
        ("c++", "vitamin c"),
    ],
)
def test_a_keyword_does_not_match_another_word(tmp_path, keyword, text):
    assert chosen(library_with(tmp_path, [keyword]), "shop", text)[1] == "rest"


def test_a_plural_counts_as_the_keyword_but_a_shared_stem_yields_to_one(tmp_path):
    library = library_with(tmp_path, ["shirt", "flats", "coat"], ["screen", "nut"])
    assert chosen(library, "shop", "shirts with a screen print")[1] == "short"
    assert chosen(library, "shop", "a flat screen")[1] == "long"
    assert chosen(library, "shop", "coated nuts")[1] == "long"


def test_a_star_serves_all_other_types(tmp_path):
    library = SkillLibrary.load(write(tmp_path, task_to_skill={"*": "rest", "pick": "short"}))
    assert [chosen(library, task_type)[1] for task_type in ("pick", "heat")] == ["short", "rest"]


@pytest.mark.parametrize("kind", ["compare", "multi_hop_reasoning"])
def test_a_type_that_is_named_like_a_kind_of_question_takes_no_other_types_tasks(tmp_path, kind):
    library = SkillLibrary.load(write(tmp_path, task_to_skill=TYPES | {kind: "long"}, task_keywords=KEYWORDS))
    assert chosen(library, "shop", "Which is c++, this or that?")[1] == chosen(library, "shop", "c++")[1] == "short"


def test_tasks_are_counted_by_skill_and_an_unused_skill_shows(tmp_path):
    library = SkillLibrary.load(write(tmp_path, task_to_skill={"a": "short", "b": "short", "c": "general_skills"}))
    tasks = [Task(str(number), task_type) for number, task_type in enumerate("abac")]
    assert library.tasks_per_skill(tasks) == {"short": 3, "long": 0, "rest": 0, "general_skills": 1}


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({}, "other is only for libraries with keywords"),
        ({"task_keywords": KEYWORDS}, ""),
        ({"task_keywords": {"pick": ["tea"]}, "task_to_skill": {"pick": "short"}}, "coffee"),
    ],
)
def test_a_type_without_skills_is_an_error(tmp_path, changes, text):
    library = SkillLibrary.load(write(tmp_path, **changes))
    with pytest.raises(UserError, match="no skills for the task type 'heat'"):
        library.for_task(Task("id", "heat", text))


def test_empty_files_give_no_text(tmp_path):
    write(tmp_path)
    (tmp_path / "general_skills.md").write_text("")
    (tmp_path / "short.md").write_text("\n")
    library = SkillLibrary.load(tmp_path)
    assert library.for_task(Task("id", "pick")) == ""
    assert library.for_task(Task("id", "pick_two")) == "long é {x}"


def test_a_type_may_ask_for_the_general_rules_alone(tmp_path):
    library = SkillLibrary.load(write(tmp_path, task_to_skill={"pick": "general_skills"}))
    assert chosen(library, "pick") == ["general_skills"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"skill_files": ["a.md"]}, 'no object .* under "skill_files"'),
        ({"skill_files": {"short": "short.md"}}, 'no "general_skills"'),
        ({"skill_files": {**FILES, "long": "absent.md"}}, "absent.md does not exist"),
        ({"skill_files": {**FILES, "long": "../long.md"}}, "outside its folder"),
        ({"skill_files": {**FILES, "long": None}}, "bad entry 'long'"),
        ({"task_to_skill": None}, 'no object .* under "task_to_skill"'),
        ({"task_to_skill": {"": "short"}}, "bad entry ''"),
        ({"task_to_skill": {"pick": "shrot"}}, "'shrot'"),
        ({"task_keywords": {"pick": "tea"}}, "a list of words"),
        ({"task_keywords": {"pick": [" "]}}, "Put a word"),
        ({"task_keywords": {"drinks": ["tea"]}}, "'drinks'"),
    ],
)
def test_a_bad_mapping_is_refused_at_load(tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        SkillLibrary.load(write(tmp_path, **changes))


def test_a_folder_without_a_mapping_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no skill_mapping\.json"):
        SkillLibrary.load(tmp_path)


def test_the_alfworld_library_covers_each_type_and_names_no_instance():
    library = SkillLibrary.load(AlfWorld.skills_dir)
    assert 480 <= len(library.general.split()) <= 600
    texts = {library.for_task(Task("id", task_type)) for task_type in AlfWorld.type_labels}
    assert len(texts) == 6
    for text in texts:
        assert 200 <= len(text.removeprefix(library.general).split()) <= 430
        assert not re.search(r"[a-z] \d", text)
