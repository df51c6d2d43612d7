def test_no_help_text_turns_into_an_emoji():
    import typer
    from rich.emoji import Emoji

    from lockstep._cli.app import app

    commands = typer.main.get_command(app).commands.values()
    texts = [one.help or "" for command in commands for one in (command, *command.params)]
    assert [text for text in texts if Emoji.replace(text) != text] == []
