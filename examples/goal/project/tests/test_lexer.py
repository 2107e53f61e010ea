import unittest

from textkit import words


class Words(unittest.TestCase):
    def test_apostrophes_stay_inside_words(self):
        self.assertEqual(words("Don't stop."), ["don't", "stop"])
