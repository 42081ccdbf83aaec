templates!("cpu":);
