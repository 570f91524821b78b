"""One call of the optimizer, from top to bottom.

Parts that the stack lacks are left out while tracing. Leaves travel in flat dicts, by name. What
comes out is the new params for `apply_gradients`, or the updates for `update`.
"""

from ampgrad._base import trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.window.state import AccumulateState
from ampgrad._step import commit, optimize, sharded, syncing, windowing
from ampgrad._step.plan import Batch, Plan, Result, Stepped


def run(plan: Plan, state: Tree) -> tuple[Tree, Tree]:
    """Adds the micro-batch to its window, and takes a step if that closes the window."""
    leaves = plan.leaves
    if plan.stack.window:
        window = windowing.add(plan, plan.stack.window, state)

        def close(sums: Leaves, params: Leaves, old: AccumulateState) -> tuple[Result, Tree]:
            closed = window.reduce(sums, params, old)
            step = sharded.map_over_shares(take_step, closed.split)
            stepped = step(plan, closed.batch, params, old.inner_state)
            return window.record(closed, stepped, old)

        result, new = window.if_it_closes(close)
    else:
        batch = Batch(leaves.widen_gradients(), leaves.statistics, plan.extra_args, plan.has_weight)
        result, new, _ = take_step(plan, batch, leaves.params, state)
    finish = leaves.make_params if plan.writes_params else leaves.make_updates
    return finish(*result), trees.cast_like(new, state)


def take_step(plan: Plan, batch: Batch, params: Leaves, state: Tree) -> Stepped:
    """Runs everything inside the window, whose state is taken apart once and nested once."""
    sent = plan.matrices.send_to_state(params, params, state)
    start = commit.take_apart(plan.stack, plan.leaves, params | sent, state)
    batch, syncs = syncing.prepare(plan, start, batch)
    optimizer = optimize.GatedOptimizer(plan, start, batch, state)

    verdict = optimizer.judge()
    move, inner, verdict, figures = optimizer.run(verdict, after=syncs.are_ready)
    move, inner = syncs.run(verdict, move, inner)
    values, state = commit.commit(start, move, inner, writes_params=plan.writes_params)
    values = plan.matrices.bring_back(values, {name: params[name] for name in sent})
    return Stepped(Result(values, move.statistics), state, figures)
