"""What the dataset loader and the verifier both know of reasoning-gym."""

NOT_INSTALLED = "reasoning-gym is not installed: pip install 'vigor-rl[gym]'"

# The loader must recognise a row without the library, which is an extra and slow to import.
_NAMES = """
    ab acre advanced_geometry aiw arc_1d arc_agi base_conversion basic_arithmetic bf
    binary_alternation binary_matrix bitwise_arithmetic boxnet caesar_cipher calendar_arithmetic
    chain_sum circuit_logic codeio coin_flip color_cube_rotation complex_arithmetic composite
    count_bits count_primes countdown course_schedule cryptarithm decimal_arithmetic
    decimal_chain_sum dice emoji_mystery family_relationships figlet_font fraction_simplification
    futoshiki game_of_life game_of_life_halting gcd graph_color group_anagrams gsm_symbolic
    intermediate_integration isomorphic_strings jugs kakurasu knight_swap knights_knaves
    largest_island lcm leg_counting letter_counting letter_jumble list_functions mahjong_puzzle
    manipulate_matrix maze mini_sudoku modulo_grid n_queens needle_haystack number_filtering
    number_format number_sequence number_sorting palindrome_generation palindrome_partitioning
    path_star polynomial_equations polynomial_multiplication pool_matrix power_function
    prime_factorization products propositional_logic puzzle24 quantum_lock ransom_note rearc
    rectangle_count rotate_matrix rotten_oranges rubiks_cube rush_hour self_reference
    sentence_reordering shortest_path simple_equations simple_geometry simple_integration sokoban
    spell_backward spiral_matrix string_insertion string_manipulation string_splitting
    string_synthesis sudoku survo syllogism time_intervals tower_of_hanoi tsumego word_ladder
    word_sequence_reversal word_sorting zebra_puzzles
"""
DATASET_NAMES = frozenset(_NAMES.split())

# Found by scoring right and wrong answers to each dataset: see `benchmarks/gym_scorers.py`.
_REFUSED = {
    "coin_flip": "its scorer takes 0 for any probability below 1",
    "composite": "it has no scorer of its own; list its datasets as sources, with weights",
    "game_of_life_halting": "its scorer takes any text for True",
    "propositional_logic": "its scorer takes a copy of a premise for a conclusion",
    "puzzle24": "its scorer does not check that the given numbers are used",
}


def why_refused(dataset: str) -> str | None:
    reason = _REFUSED.get(dataset)
    return reason and f"reasoning-gym's {dataset} is refused, since {reason}"
