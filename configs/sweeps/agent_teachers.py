"""What should the teacher of an agent's calls read? This plan was committed before any of its runs.

    python launch/sweep.py --sweep=agent_teachers

The agent of configs/reading_agent.py writes a search query, and answers from the sentence that it finds.

Questions
1. Does a teacher with a text for each call beat `grpo`, under `pcsd` and under `sdar`? It reads the question when it
   scores the query, and the answer when it scores the answer.
2. Does a teacher that reads the answer on both calls do worse than that, and worse than `grpo`?
3. Does `pcsd` beat `sdar`?
4. Does the gain need the task's own texts? The control's teacher reads another task's text for the same call.
5. Does the example raise exact match by 15 points or more over the untrained model, as the mean of the seeds?

Analysis
The outcome is greedy exact match after the last update, on all 231 held-out questions, for seeds 100 to 104. Each
question is a list of differences, paired by seed, and one counts as found if its 95% t interval excludes 0. Every
difference is reported, and no run is dropped. How often the right sentence was found is reported too, and not tested.

Choices
All settings are those of configs/reading.py. The texts were chosen after a trial of the same task as a game, with seeds
0 and 1, on the same held-out questions. So the seeds here are new, but the questions are not.
"""

from pcsd_jax.configs.sweeps import Sweep

EACH, BOTH, SDAR, CONTROL = "pcsd by call", "pcsd answer on both", "sdar by call", "pcsd other task"
ON_BOTH = "pcsd_jax.configs.reading_agent:solve_with_the_answer_on_both_calls"

sweep = Sweep(
    configs=["reading_agent"],
    by_environment={"pcsd_jax.configs.reading_agent:SearchAndAnswer": {"eval.every": 0, "checkpoint.every": 0}},
    untrained={"untrained": False},
    settings={
        "grpo": {"method": "grpo"},
        BOTH: {"method": "pcsd", "env.agent": ON_BOTH},
        EACH: {"method": "pcsd"},
        SDAR: {"method": "sdar"},
        CONTROL: {"method": "pcsd_jax.objective.controls:pcsd"},
    },
    comparisons=[
        *((EACH, "grpo"), (SDAR, "grpo")),  # Question 1.
        *((BOTH, EACH), (BOTH, "grpo")),  # Question 2.
        *((EACH, SDAR), (EACH, CONTROL), (EACH, "untrained")),  # Questions 3, 4 and 5.
    ],
    seeds=5,
    first_seed=100,
)
