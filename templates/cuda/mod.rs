templates!("cuda":);
