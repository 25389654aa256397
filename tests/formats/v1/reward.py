def score(solution_str):
    return sum(map(ord, solution_str)) % 5 / 4
