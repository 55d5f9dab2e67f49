"""The private names of torch that mmopt uses. docs/architecture.md says what each one buys.

Each is looked up only when it is needed, so a rename in torch cannot break `import mmopt`.
"""
