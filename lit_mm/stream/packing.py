"""Several samples per row."""

from collections.abc import Sequence

from lit_mm.stream.lanes import Cost, Costs, Cursor, Lanes


class Packer:
    """Fills each row from a short queue of the lane's next samples. The oldest always goes first, so none starves."""

    def __init__(self, lanes: Lanes, costs: Costs, max_tokens: int, max_tiles: int | None, lookahead: int = 16) -> None:
        self.lanes, self.costs, self.lookahead = lanes, costs, lookahead
        self.room = Cost(max_tokens, max_tiles or 1 << 30)
        self._known: dict[int, dict[int, Cost]] = {}

    def row(self, lane: int, cursor: Cursor) -> tuple[list[int], Cursor]:
        taken, known = cursor.taken, self._known.get(lane, {})
        queue = {number: known[number] for number in cursor.waiting if number in known}
        if len(queue) < len(cursor.waiting):
            queue = self._measured(lane, cursor.waiting)
        # The queue holds a row's worth, and `lookahead` more to choose from when the row is nearly full.
        while (spare := len(queue) - len(_first_fit(list(queue.values()), self.room))) < self.lookahead:
            more = self.lookahead - spare
            queue |= self._measured(lane, range(taken, taken + more))
            taken += more
        numbers = list(queue)
        chosen = [numbers[index] for index in _fill(list(queue.values()), self.room)]
        for number in chosen:
            del queue[number]
        self._known[lane] = queue
        return [self.lanes.position(lane, number) for number in chosen], Cursor(taken, tuple(queue))

    def _measured(self, lane: int, numbers: Sequence[int]) -> dict[int, Cost]:
        return dict(zip(numbers, self.costs([self.lanes.position(lane, n) for n in numbers]), strict=True))


def _first_fit(costs: Sequence[Cost], room: Cost) -> list[int]:
    """The oldest samples, for as long as they fit. The first is taken whatever it costs."""
    tokens = tiles = 0
    for index, cost in enumerate(costs):
        tokens, tiles = tokens + cost.tokens, tiles + cost.tiles
        if index and (tokens > room.tokens or tiles > room.tiles):
            return list(range(index))
    return list(range(len(costs)))


def _fill(costs: Sequence[Cost], room: Cost) -> list[int]:
    """The first sample, and the others whose tokens come nearest to filling the row, the older the better."""
    free = max(0, room.tokens - costs[0].tokens)
    # A subset sum: bit n of reach[i] says that samples 1 to i can add up to n tokens.
    reach = [1]
    for cost in costs[1:]:
        reach.append((reach[-1] | reach[-1] << cost.tokens) & ((2 << free) - 1))
    best, total = [], reach[-1].bit_length() - 1
    for index in range(len(costs) - 1, 0, -1):
        if not reach[index - 1] >> total & 1:
            best.append(index)
            total -= costs[index].tokens
    if costs[0].tiles + sum(costs[index].tiles for index in best) <= room.tiles:
        return [0, *reversed(best)]
    chosen, (tokens, tiles) = [0], costs[0]
    for index, cost in enumerate(costs[1:], 1):
        if tokens + cost.tokens <= room.tokens and tiles + cost.tiles <= room.tiles:
            chosen.append(index)
            tokens, tiles = tokens + cost.tokens, tiles + cost.tiles
    return chosen
