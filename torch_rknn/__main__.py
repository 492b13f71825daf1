from torch_rknn.cli import app

app(prog_name="torch-rknn")
