from feedline.cli import app

app(prog_name="feedline")
