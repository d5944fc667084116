"""A model's text: its tokenizer, its chat template, and the grammars of its replies.

Of the other rooms, it imports only `files`.
"""
