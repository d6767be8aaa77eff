import collections
import contextlib
import json
import random
import re

import pytest

from pcsd_jax.envs.alfworld import open_game
from pcsd_jax.envs.alfworld.fast import FastGame
from pcsd_jax.envs.alfworld.generate import Household, generate_games
from pcsd_jax.errors import UserError


def explore(path, rng, steps):
    """Commands that favour the verbs tried least, with some spoilt by case, spacing or bad timing."""
    game, tried, commands = FastGame(path), collections.Counter(), []
    state = game.reset()
    for _ in range(steps):
        by_verb = collections.defaultdict(list)
        for command in state.admissible:
            by_verb[command.split()[0]].append(command)
        weights = [0.3 if verb == "go" else 1 / (1 + tried[verb]) ** 2 for verb in by_verb]
        (verb,) = rng.choices(list(by_verb), weights)
        tried[verb] += 1
        command = rng.choice(by_verb[verb])
        if rng.random() < 0.1:
            stale = rng.choice(commands or [""])
            command = rng.choice([command.upper(), f" \t{command}\n", command.replace(" ", "  "), "", stale])
        commands.append(command)
        state = game.step(command)
    return commands


def assert_engines_agree(path, commands):
    """Returns the states, the first one included."""
    pytest.importorskip("textworld")
    fast = open_game(path, "fast")
    with contextlib.closing(open_game(path, "official")) as official:
        states = [official.reset()]
        assert fast.reset() == states[0], path
        for i, command in enumerate(commands):
            states.append(official.step(command))
            assert fast.step(command) == states[-1], (path, commands[: i + 1])
    return states


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    generate_games(folder, 0, {"train": 6}, Household(receptacles=8, objects=7, closed_share=0.7))
    return sorted(folder.rglob("game.tw-pddl"))


@pytest.fixture
def write_game(games, tmp_path):
    """Writes a generated game with some parts replaced, or passed through a function."""
    original = json.loads(games[0].read_text())

    def write(**parts):
        if not parts.keys() <= original.keys():
            pytest.skip("without the alfworld package, generated games have no domain or grammar to change")
        parts = {key: part(original[key]) if callable(part) else part for key, part in parts.items()}
        path = tmp_path / "game.tw-pddl"
        path.write_text(json.dumps(original | parts))
        return path

    return write


@pytest.mark.parametrize("index", range(6))
def test_agrees_with_the_official_engine_up_to_a_win_and_after_it(games, index):
    walkthrough = json.loads(games[index].read_text())["walkthrough"]
    states = assert_engines_agree(games[index], walkthrough + explore(games[index], random.Random(index), 10))
    assert states[len(walkthrough)].won


# Six receptacles share the agent's first location, and the egg lies in two receptacles.
# SinkType is a type of object, as in real problems.
ODD_TEMPLATE = """
(define (problem odd) (:domain alfred)
(:objects agent1 - agent  loc_bar_a loc_bar_b - location  ; a comment (
  Fridge_bar_1 Microwave_bar_1 Sink_bar_1 Sink_bar_1_bar_SinkBasin Shelf_bar_1 Shelf_bar_2 Safe_bar_1
  - receptacle
  Apple_bar_1 Apple_bar_2 Egg_bar_1 Lamp_bar_1 ButterKnife_bar_1 Box_bar_1 Unused_bar_1 - object
  FridgeType MicrowaveType SinkBasinType ShelfType - rtype  SinkType ThingType ButterKnifeType - otype)
(:init (atLocation agent1 loc_bar_a) (= (distance loc_bar_a loc_bar_b) 3) (= (total-cost) 0)
  (receptacleType Fridge_bar_1 FridgeType) (receptacleType Microwave_bar_1 MicrowaveType)
  (receptacleType Sink_bar_1 SinkType) (receptacleType Sink_bar_1_bar_SinkBasin SinkBasinType)
  (receptacleType Shelf_bar_1 ShelfType) (receptacleType Shelf_bar_2 ShelfType)
  (canContain ShelfType ThingType) (canContain ShelfType ButterKnifeType) (canContain FridgeType ThingType)
  (openable Fridge_bar_1) (openable Safe_bar_1) (opened Safe_bar_1)
  (receptacleAtLocation Safe_bar_1 loc_bar_b)
  (inReceptacle Egg_bar_1 Safe_bar_1) (objectAtLocation Egg_bar_1 loc_bar_b) (isCool Egg_bar_1)
  (toggleable Lamp_bar_1) (isReceptacleObject Box_bar_1) (inReceptacleObject Egg_bar_1 Box_bar_1)
  (objectType ButterKnife_bar_1 ButterKnifeType) (sliceable Apple_bar_1) (sliceable Apple_bar_2)
  {facts})
(:goal (exists (?o - object) (and (isOn ?o) (not (opened Safe_bar_1)))))
(:metric minimize (total-cost)))
"""
ODD_FACTS = [
    f"(receptacleAtLocation {id_} loc_bar_a)"
    for id_ in (
        "Fridge_bar_1",
        "Microwave_bar_1",
        "Sink_bar_1",
        "Sink_bar_1_bar_SinkBasin",
        "Shelf_bar_1",
        "Shelf_bar_2",
    )
] + [
    f"(inReceptacle {id_} Shelf_bar_2) (objectAtLocation {id_} loc_bar_a) (objectType {id_} ThingType)"
    f"(pickupable {id_}) (cleanable {id_}) (heatable {id_}) (coolable {id_})"
    for id_ in ("Apple_bar_1", "Apple_bar_2", "Egg_bar_1", "Lamp_bar_1", "ButterKnife_bar_1", "Box_bar_1")
]
ODD_ROOM = ODD_TEMPLATE.format(facts="\n".join(ODD_FACTS))


def tour_of_the_odd_room():
    """Commands that reach every action and every kind of description."""

    def handle(thing, *treatments):
        commands = [f"take {thing} from shelf 1", f"examine {thing}"]
        for verb, appliance in treatments:
            commands += [f"{verb} {thing} with {appliance} 1", f"examine {thing}"]
        return [*commands, f"move {thing} to shelf 2"]

    heat, cool, clean = ("heat", "microwave"), ("cool", "fridge"), ("clean", "sinkbasin")
    return [
        *("help", "take butterknife 1 from shelf 1", "slice apple 1 with butterknife 1", "inventory"),
        *("slice apple 2 with butterknife 1", "examine butterknife 1", "clean butterknife 1 with sink 1"),
        *("clean butterknife 1 with sinkbasin 1", "examine butterknife 1", "move butterknife 1 to shelf 2"),
        *handle("apple 1", heat, cool, clean, heat),
        *handle("apple 2", clean),
        *handle("egg 1", heat, clean, cool),
        *handle("box 1", heat),
        *("take lamp 1 from shelf 1", "examine lamp 1", "move lamp 1 to shelf 1", "use lamp 1"),
        *handle("lamp 1"),
        *(
            "take egg 1 from shelf 2",
            "move egg 1 to fridge 1",
            "open fridge 1",
            "move egg 1 to fridge 1",
            "look",
        ),
        *("go to shelf 1", "go to safe 1", "take egg 1 from safe 1", "close safe 1", "go to sink 1"),
        *("move egg 1 to fridge 1", "use lamp 1", "use lamp 1"),
    ]


def test_agrees_with_the_official_engine_on_every_quirk(write_game):
    states = assert_engines_agree(write_game(pddl_problem=ODD_ROOM), tour_of_the_odd_room())
    texts = [state.text for state in states]
    assert texts.count("Nothing happens.") == 3  # the sink, the closed fridge, and going nowhere
    assert len({text for text in texts if text.startswith(("This ", "There's"))}) == 16
    assert [state.won for state in states[-3:]] == [True, False, True]


def test_games_share_nothing_and_reset_fully(games):
    commands = explore(games[0], random.Random(0), 100)
    first, second = FastGame(games[0]), FastGame(games[0])
    start = first.reset()
    states = [first.step(command) for command in commands]
    assert [second.step(command) for command in commands] == states
    assert first.reset() == start
    assert [first.step(command) for command in commands] == states


def test_layout_and_comments_do_not_change_the_dialect(games, write_game):
    path = write_game(
        pddl_domain=lambda text: "; a comment\n" + text.upper().replace("\n", "\r\n"),
        grammar=lambda text: text.replace("\n", "\n\n  "),
    )
    assert FastGame(path).step("help") == FastGame(games[0]).step("help")


def with_goal(goal):
    return ODD_ROOM[: ODD_ROOM.index("(:goal")] + f"(:goal {goal}))"


def test_a_game_that_wants_two_of_its_one_lamp_is_played_and_never_won(write_game):
    goal = "(exists (?o ?p - object) (and (toggleable ?o) (toggleable ?p) (not (= ?o ?p)) (isOn ?o)))"
    assert not assert_engines_agree(write_game(pddl_problem=with_goal(goal)), ["use lamp 1"])[-1].won


@pytest.mark.parametrize(
    ("part", "text", "cause"),
    [
        ("pddl_domain", lambda text: text.replace("(cleanable ?o)", ""), "domain is not a known one"),
        ("grammar", lambda text: text.replace("You close", "You  close"), "grammar is not a known one"),
        ("grammar", lambda text: text.replace("is to: ", "is to: #help.feedback#"), "no task in plain text"),
        ("pddl_problem", "", "not one complete list"),
        ("pddl_problem", "())", "not one complete list"),
        ("pddl_problem", "(define)", "in that order"),
        ("pddl_problem", "(é)", "outside ASCII"),
        ("pddl_problem", "(" * 100_000, "not one complete list"),
        ("pddl_problem", ODD_ROOM.replace("Unused", "Egg"), "twice"),
        ("pddl_problem", ODD_ROOM.replace("Egg_bar_1", "Egg1"), "not of the form"),
        ("pddl_problem", ODD_ROOM.replace("Egg_bar_1", "{Egg}_bar_1"), "not of the form"),
        ("pddl_problem", ODD_ROOM.replace("(isCool Egg", "(isCool Safe"), "wrong arguments"),
        ("pddl_problem", ODD_ROOM.replace("(isCool", "(isWet"), "unknown predicate"),
        ("pddl_problem", ODD_ROOM.replace("(atLocation agent1 loc_bar_a)", ""), "one agent"),
        ("pddl_problem", ODD_ROOM.replace("agent1", "P"), "which TextWorld reserves"),
        ("pddl_problem", with_goal("(exists (?o - object) (and (toggleable ?o) (sliceable ?o)))"), "can meet its goal"),
        ("pddl_problem", with_goal("(and (isOn Lamp_bar_1) (not (pickupable Lamp_bar_1)))"), "can meet its goal"),
        ("pddl_problem", ODD_ROOM.replace("AtLocation Safe", "AtLocation Sink"), "two locations"),
        ("pddl_problem", with_goal("(forall (?o - object) (isHot ?o))"), "not a list of words"),
        ("pddl_problem", with_goal("(checked agent1)"), "unknown condition"),
        ("pddl_problem", with_goal("(isHot ?o)"), "unknown condition"),
        ("pddl_problem", with_goal("(and " * 5000 + ")" * 5000), "recursion"),
        ("pddl_problem", with_goal("(exists (?a ?b ?c ?d ?e ?f - object) (isHot ?a))"), "to work out"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refuses_what_it_does_not_implement(write_game, part, text, cause):
    path = write_game(**{part: text})
    with pytest.raises(UserError, match=f"{re.escape(str(path))}.*{cause}.*env.engine=official"):
        FastGame(path)


def test_a_mangled_problem_is_refused_or_plays(write_game):
    rng, outcomes = random.Random(0), collections.Counter()
    tokens = re.findall(r"[()]|[^\s()]+", re.sub(r";.*", "", ODD_ROOM))
    spare = [*tokens, "", "()", "(())", "(not)", "(= a)", "(exists)", "(and)", "-", "?", "\0", "\ud800", "²"]
    for _ in range(600):
        mangled = list(tokens)
        for _ in range(rng.randint(1, 2)):
            # Half of the changes fall on the goal, which is short but has most of the syntax.
            at = rng.randrange(-40 if rng.random() < 0.5 else -len(mangled), -1)
            mangled[at : at + rng.randint(0, 1)] = [rng.choice(spare)]
        try:
            explore(write_game(pddl_problem=" ".join(mangled)), rng, 15)
            outcomes["played"] += 1
        except UserError as error:
            assert len(str(error)) < 600
            outcomes["refused"] += 1
    assert min(outcomes["played"], outcomes["refused"]) >= 10, outcomes


def test_a_mangled_file_is_refused_or_plays(games, tmp_path):
    rng, original, path, refused = random.Random(0), games[0].read_bytes(), tmp_path / "game.tw-pddl", 0
    for _ in range(150):
        at = rng.randrange(len(original))
        path.write_bytes(original[:at] + rng.randbytes(rng.randrange(3)) + original[at + rng.choice([1, 9, 10**6]) :])
        try:
            explore(path, rng, 5)
        except UserError:
            refused += 1
    assert 0 < refused < 150
