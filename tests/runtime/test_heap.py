from raygnn.runtime.workers.heap import HeapLimit


class Process:
    def __init__(self):
        self.in_use, self.freed, self.trims = 0, 0, 0
        self.heap = HeapLimit(lambda: self.in_use + self.freed, self.trim)
        self.heap.limit = 1000

    def trim(self):
        self.freed, self.trims = 0, self.trims + 1

    def has(self, in_use, freed):
        self.in_use, self.freed = in_use, freed
        self.heap.check()
        return self.in_use + self.freed


def test_freed_memory_is_kept_up_to_the_plan():
    process = Process()
    assert [process.has(600, freed) for freed in (0, 400, 401, 400)] == [600, 1000, 600, 1000]


def test_a_process_that_needs_more_than_its_plan_is_not_trimmed_again_and_again():
    process = Process()
    assert [process.has(2000, 100) for _ in range(3)] == [2000, 2100, 2100] and process.trims == 1
    assert process.has(2000, 900) == 2000
