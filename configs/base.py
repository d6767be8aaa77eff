"""Every field with its default: the paper's recipe, without a model or an environment."""

from ml_collections import ConfigDict, config_dict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.method = "pcsd"  # a name in pcsd_jax/objective/methods.py, or file.py:name
    config.advantage = "episode"  # episode, turn, gigpo, or file.py:name
    config.teacher = "frozen"  # or live: the policy at the start of each update
    config.parallel = "fsdp"  # shards the state; pmap replicates it

    model = config.model = ConfigDict()
    model.path = ""  # a Hugging Face name or folder
    model.dtype = "auto"  # of the computation: float32 on a CPU, else bfloat16
    model.attention = "auto"  # splash on a TPU, cuDNN on a GPU; or xla everywhere
    model.lora_rank = 0  # 0 trains every weight
    model.lora_alpha = 32.0  # adapters are scaled by alpha / rank

    env = config.env = ConfigDict()  # fields that a config adds here go to the environment
    env.name = ""  # its import path
    env.max_turns = 50
    env.history = 2  # (observation, action) pairs in the prompt
    env.template = ""  # a prompt file; empty for the environment's own
    env.skills_dir = ""  # a skill library; empty for the environment's own
    env.actors = 0  # processes on each host; 0 for one a core, and at most 32
    env.timeout = 120.0  # seconds after which a silent actor is replaced

    rollout = config.rollout = ConfigDict()
    rollout.tasks = 16  # in each update
    rollout.group_size = 8  # episodes of each task
    rollout.max_prompt_tokens = 2048
    rollout.max_response_tokens = 512
    rollout.temperature = 1.0
    rollout.slots = 64  # the most responses that one device decodes at a time
    rollout.sync_tokens = 8  # tokens decoded between refills of the slots

    reward = config.reward = ConfigDict()
    reward.win = 10.0
    reward.format_penalty = 0.1  # for the turn and gigpo advantages
    reward.gigpo_discount = 0.95
    reward.gigpo_divides_by_std = True

    loss = config.loss = ConfigDict()
    loss.clip = 0.2
    loss.dual_clip = 3.0
    loss.kl_coef = 0.01
    loss.entropy_coef = 0.001

    pcsd = config.pcsd = ConfigDict()  # see pcsd_jax/weighting.py
    pcsd.coef = 0.01  # λ; with beta, the gated baselines use it too
    pcsd.n_min = 1
    pcsd.n_max = 8
    pcsd.n_trend = config_dict.placeholder(int)  # n_max unless set
    pcsd.alpha = 0.8
    pcsd.tau_low = 0.05
    pcsd.tau_high = 0.5
    pcsd.gamma = 0.3
    pcsd.beta = 5.0

    train = config.train = ConfigDict()
    train.updates = 150
    train.minibatch_rows = 256  # the most turns in one optimiser step
    train.learning_rate = 1e-6
    train.adam_b1 = 0.9
    train.adam_b2 = 0.999
    train.adam_eps = 1e-8
    train.weight_decay = 0.01
    train.max_grad_norm = 1.0
    train.max_skipped_steps = 3  # non-finite steps in a row that stop the run
    train.old_logp = "auto"  # the sampler's in float32, else recompute
    train.micro_tokens = 2048  # on one device at a time
    train.length_step = 0  # rows are padded to multiples of this; 0 for 32 on a CPU, else 128
    train.remat = "auto"  # light keeps activations, full recomputes them; auto goes by memory

    config.eval = ConfigDict()
    config.eval.every = 5  # 0 validates only before the first update and after the last
    config.eval.episodes = 128
    config.eval.temperature = 0.4  # 0 is greedy

    config.checkpoint = ConfigDict()
    config.checkpoint.every = 5  # 0 saves only at the end, and when told to stop
    config.checkpoint.keep = 2

    config.log = ConfigDict()
    config.log.episodes_every = 10  # and in the first and the last update
    config.log.groups = 2  # saved each time
    return config.lock()
