"""Each objective's data, and its formula written out for the plain loop."""

import numpy as np
import plain
import torch
from tiny import MARKER
from torch.nn.functional import kl_div, logsigmoid

from finetune.data.shards.mds import write_shards


def write_rated(folder, rows):
    """A row is a list of documents, each (ids, mask, unit, columns)."""

    def stored(row):
        ids, masks, units, columns = zip(*row, strict=True)
        ends = np.cumsum(list(map(len, ids)))
        return np.concatenate(ids), np.c_[np.r_[0, ends[:-1]], ends], np.concatenate(masks), np.array(units), columns

    write_shards(folder, map(stored, rows), optional=2)
    return folder


def answers(seed, groups, each):
    """For each group, several answers to one prompt. Groups share books, and answers may open alike."""
    random = np.random.default_rng(seed)
    books = [random.integers(10, 300, 90) for _ in range(2)]
    for group in range(groups):
        prompt, opening = np.r_[books[group % 2], random.integers(10, 300, 5), MARKER], random.integers(10, 300, 3)
        tails = (
            np.r_[opening[: n % 2 * 3 or group % 3], random.integers(10, 300, random.integers(1, 30))]
            for n in range(each)
        )
        yield [(ids := np.r_[prompt, tail], np.arange(len(ids)) >= len(prompt)) for tail in tails]


def pair_rows(seed):
    """Some pairs lie in one row, and some in two."""
    rows = []
    for pair, sides in enumerate(answers(seed, 6, 2), 1):
        both = [(*side, 4 * pair + 2, {"pair": pair, "chosen": not n}) for n, side in enumerate(sides)]
        rows += [both] if pair % 2 else [[side] for side in both]
    return rows


def rollout_rows(seed):
    """One group has equal rewards, and some rollouts bring the sampler's log-probabilities."""
    random, rows = np.random.default_rng(seed), []
    for group, rollouts in enumerate(answers(seed, 4, 3)):
        for number, (ids, mask) in enumerate(rollouts):
            columns = {"advantage": float(random.normal()) * (group != 1)}
            if number == 0 or seed % 2:
                columns["sampler"] = random.normal(-6, 0.4, mask.sum()).astype(np.float32).tolist()
            rows.append([(ids, mask, 4 * group + 3, columns)])
    return rows


def chat_rows(seed):
    return [[(*answer, 0, {"quality": n + 1})] for group in answers(seed, 4, 2) for n, answer in enumerate(group)]


def dpo(recipe, model, other, documents):
    beta, wrong, total = recipe.beta or 0.1, recipe.label_smoothing, 0
    sides = {(d[3]["pair"], d[3]["chosen"]): d[:2] for d in documents}
    own = {side: plain.log_probabilities(model, *document) for side, document in sides.items()}
    scores = {side: (own[side] - plain.log_probabilities(other, *sides[side]).detach()).sum() for side in sides}
    pairs = [pair for pair, chosen in sides if chosen]
    c, r = (torch.stack([scores[pair, chosen] for pair in pairs]) for chosen in (True, False))
    normed = torch.stack([scores[p, True] / len(own[p, True]) - scores[p, False] / len(own[p, False]) for p in pairs])
    formulas = {
        "sigmoid": -logsigmoid(beta * (c - r)),
        "sigmoid_norm": -logsigmoid(beta * normed),
        "ipo": (normed - 0.5 / beta) ** 2,
        "hinge": (1 - beta * (c - r)).clamp(min=0),
        "apo_zero": 1 - (beta * c).sigmoid() + (beta * r).sigmoid(),
        "robust": (-(1 - wrong) * logsigmoid(beta * (c - r)) + wrong * logsigmoid(beta * (r - c))) / (1 - 2 * wrong),
        "sft": -torch.cat([own[pair, True] for pair in pairs]),
    }
    for number, kind in enumerate(recipe.loss_type or ["sigmoid"]):
        total += formulas[kind].mean() * (recipe.loss_weights[number] if recipe.loss_weights else 1)
    return total, {"margin": (beta * (c - r)).mean()}


def policy_gradient(recipe, model, other, documents):
    high, gains, distances = recipe.epsilon_high or recipe.epsilon, [], []
    for ids, mask, _, columns in documents:
        own, advantage = plain.log_probabilities(model, ids, mask), columns["advantage"]
        given = columns.get("sampler")
        ratio = (own - (torch.tensor(given) if given else plain.log_probabilities(other, ids, mask).detach())).exp()
        gain = {
            "dapo": torch.min(ratio * advantage, ratio.clamp(1 - recipe.epsilon, 1 + high) * advantage),
            "cispo": ratio.clamp(max=high).detach() * advantage * own,
            "importance_sampling": ratio * advantage,
        }
        gains.append(gain[(recipe.loss_type or ["dapo"])[0]])
        distances += [ratio - 1 - ratio.log()] if advantage else []
    return -torch.cat(gains).mean(), {"sampler_distance": torch.cat(distances).mean()} if distances else {}


def distill(recipe, model, other, documents):
    beta, each = 1 if recipe.beta is None else recipe.beta, []
    for ids, mask, *_ in documents:
        logits = (plain.logits_of_targets(x, ids, mask) for x in (other, model))
        p, q = ((x[:, :331] / recipe.temperature).log_softmax(-1) for x in logits)
        p = p.detach()
        m = (beta * p.exp() + (1 - beta) * q.exp()).log()

        def kl(a, b):
            return kl_div(b, a, log_target=True, reduction="none").sum(-1)

        each.append({0: kl(p, q), 1: kl(q, p)}.get(beta, beta * kl(p, m) + (1 - beta) * kl(q, m)))
    return torch.cat(each).mean(), {}


def by_quality(log_probs, documents, power=1):
    weights = torch.tensor([float(document.columns["quality"]) ** power for document in documents])
    means = torch.stack([each.mean() for each in log_probs])
    return -(weights * means).logsumexp(0), {"spread": means.std()}


def own(recipe, model, other, documents):
    described = [type("Document", (), {"columns": document[3]}) for document in documents]
    return by_quality([plain.log_probabilities(model, *d[:2]) for d in documents], described, **recipe.objective_args)


OWN = "plain_objectives:by_quality"


KINDS = {
    "dpo": (pair_rows, dpo),
    "policy_gradient": (rollout_rows, policy_gradient),
    "distill": (chat_rows, distill),
    OWN: (chat_rows, own),
}


SETTINGS = {
    "dpo": [
        {},
        {"loss_type": ["sigmoid_norm", "sft"], "loss_weights": [1, 0.3], "beta": 2},
        {"loss_type": ["ipo", "hinge", "apo_zero"], "reference_name_or_path": "other", "beta": 0.5},
        {"loss_type": "robust", "label_smoothing": 0.2, "reference_name_or_path": "other"},
    ],
    "policy_gradient": [
        {},
        {"epsilon": 0.1, "epsilon_high": 0.3},
        {"loss_type": "cispo", "epsilon_high": 1.2},
        {"loss_type": "importance_sampling"},
    ],
    "distill": [{"teacher_name_or_path": "other", **x} for x in ({}, {"beta": 0}, {"beta": 0.3, "temperature": 2}, {})],
    OWN: [{}, {"objective_args": {"power": 2}}],
}


def settings_for(folder, model, other, objective, seed, **more):
    rows = KINDS[objective][0](seed)
    data = write_rated(folder / "data", rows)
    own = {key: other if value == "other" else value for key, value in SETTINGS[objective][seed].items()}
    if objective == "policy_gradient":  # The rollouts' log-probabilities are made up, so that some ratios are clipped.
        own["allow"] = "off_policy"
    return rows, {
        "model_name_or_path": model, "tokenized_mds_train": data, "tokenized_mds_validation": data,
        "output_dir": folder / "run", "objective": objective, "global_batch_size": 5, "max_steps": 2,
        "learning_rate": 3e-3, "lr_scheduler_type": "constant", "adam_epsilon": 1e-4, "max_grad_norm": 0,
        "save_steps": 0, "dataloader_num_workers": 0, **own, **more,
    }  # fmt: skip
