from confint.cli import start

start()
